"""A long-lived `contenox acp`, driven as an editor drives it: JSON-RPC, one message to a line."""

import asyncio
import itertools
import time
from typing import Any, ClassVar

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.callers import acp_messages
from ctxcert_agent.callers.contenox import Contenox
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.child import Child
from ctxcert_agent.wire.loose_json import dig, parse, text_at
from ctxcert_agent.wire.reply import OnOutput, Output, Reply
from ctxcert_agent.wire.tap import Tap

_SETUP_LIMIT_S = 60
_IS_THINKING = {"agent_message_chunk": False, "agent_thought_chunk": True}
_CAP_NOTICE = "\u26a0"  # opens contenox's own remark that the output cap was reached


class Acp:
    """A caller that keeps one contenox process for each stable context, with a session for each conversation."""

    kind: ClassVar[pb.Caller.ValueType] = pb.CALLER_ACP

    def __init__(self, contenox: Contenox, tap: Tap) -> None:
        self._contenox = contenox
        self._tap = tap
        self._child: Child | None = None
        self._ids = itertools.count(1)
        self._session = ""

    async def open(self, stable: str, output_tokens: int) -> None:
        """Start a new process, since contenox reads the chain with the stable context only once."""
        self._contenox.reset(stable, output_tokens)
        self._child = await self._contenox.start_acp()
        await self._set_up("initialize", acp_messages.initialize_params(capabilities={}))

    async def new_conversation(self) -> None:
        result = await self._set_up("session/new", acp_messages.new_session_params(self._contenox.home))
        self._session = dig(result, "sessionId")

    async def turn(self, text: str, on_output: OnOutput) -> None:
        await self._call("session/prompt", acp_messages.prompt_params(self._session, text), on_output)

    def take_replies(self) -> list[Reply]:
        return self._tap.take()

    async def close(self) -> None:
        if self._child:
            await self._child.stop()
            self._child = None
        await self._tap.hang_up()

    async def _set_up(self, method: str, params: object) -> Any:
        """Make a call that is no turn, and return its result. Any failure of it is one of set-up."""
        try:
            async with asyncio.timeout(_SETUP_LIMIT_S):
                return await self._call(method, params, lambda _: None)
        except TimeoutError:
            raise Failure(pb.ERROR_KIND_SETUP, f"contenox did not answer {method} in {_SETUP_LIMIT_S} s") from None
        except Failure as failure:
            raise Failure(pb.ERROR_KIND_SETUP, str(failure)) from None

    async def _call(self, method: str, params: object, on_output: OnOutput) -> Any:
        """Make a call and return its result. Output that the session shows until then is reported."""
        assert self._child
        call_id = next(self._ids)
        self._child.expect_answer()
        acp_messages.send(self._child, {"id": call_id, "method": method, "params": params})
        while line := await self._child.read_line():
            at = time.monotonic()
            message = parse(line)
            message_id = dig(message, "id")
            message_method = dig(message, "method")
            if message_method is None and message_id == call_id:
                return _result_of(message)
            if message_method and message_id is not None:
                # It asks for a permission or a file. A measurement grants nothing.
                acp_messages.refuse(self._child, message_id)
            elif dig(message, "params", "sessionId") == self._session:
                output = _output_in(message, at)
                if output:
                    on_output(output)
        raise Failure(pb.ERROR_KIND_CALLER, f"contenox acp exited: {await self._child.last_words()}")


def _result_of(response: Any) -> Any:
    if error := dig(response, "error"):
        raise Failure(pb.ERROR_KIND_CALLER, f"contenox said: {dig(error, 'message')}")
    return dig(response, "result")


def _output_in(message: Any, at: float) -> Output | None:
    """Return the model's text in a session update, or None if it holds none."""
    update = dig(message, "params", "update")
    thinking = _IS_THINKING.get(text_at(update, "sessionUpdate") or "")
    text = text_at(update, "content", "text")
    if thinking is None or not text or text.lstrip().startswith(_CAP_NOTICE):
        return None
    return Output(at, text, thinking)
