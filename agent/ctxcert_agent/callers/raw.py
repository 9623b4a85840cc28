"""The control: turns sent straight to the backend."""

from typing import ClassVar

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.wire.reply import Message, OnOutput, Reply, answer_of


class Raw:
    """A caller that keeps the conversation itself, and sends it straight to the backend."""

    kind: ClassVar[pb.Caller.ValueType] = pb.CALLER_RAW

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._messages: list[Message] = []
        self._replies: list[Reply] = []
        self._output_tokens = 0

    async def open(self, stable: str, output_tokens: int) -> None:
        self._messages = [Message(role="system", content=stable)]
        self._output_tokens = output_tokens

    async def new_conversation(self) -> None:
        del self._messages[1:]  # all but the system message

    async def turn(self, text: str, on_output: OnOutput) -> None:
        self._messages.append(Message(role="user", content=text))
        reply = await self._backend.raw_turn(self._messages, self._output_tokens, on_output)
        self._messages.append(Message(role="assistant", content=answer_of(reply.outputs)))
        self._replies.append(reply)

    def take_replies(self) -> list[Reply]:
        replies = self._replies
        self._replies = []
        return replies

    async def close(self) -> None:
        await self._backend.release()
