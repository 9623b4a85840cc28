"""A contenox process for each turn, as a script or a shell user runs it. Its start-up is part of the turn."""

import time
from typing import ClassVar

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.callers.contenox import Contenox
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.reply import OnOutput, Output, Reply
from ctxcert_agent.wire.tap import Tap

# v0.36 exits with this when an answer that it did not stream reaches the output cap, as ours are meant to.
_AT_THE_CAP = "token limit reached"


class OneShot:
    """A caller that starts contenox for each turn, and reads the answer from its stdout."""

    kind: ClassVar[pb.Caller.ValueType] = pb.CALLER_ONE_SHOT

    def __init__(self, contenox: Contenox, tap: Tap) -> None:
        self._contenox = contenox
        self._tap = tap
        self._stable = ""
        self._output_tokens = 0

    async def open(self, stable: str, output_tokens: int) -> None:
        self._stable = stable
        self._output_tokens = output_tokens

    async def new_conversation(self) -> None:
        self._contenox.reset(self._stable, self._output_tokens)

    async def turn(self, text: str, on_output: OnOutput) -> None:
        child = await self._contenox.start_one_shot(text)
        try:
            while data := await child.read():
                on_output(Output(time.monotonic(), data.decode(errors="replace")))
            exit_status = await child.process.wait()
            if exit_status != 0:
                complaint = await child.last_words()
                if _AT_THE_CAP not in complaint:
                    raise Failure(pb.ERROR_KIND_CALLER, f"contenox said: {complaint}")
        finally:
            await child.stop()

    def take_replies(self) -> list[Reply]:
        return self._tap.take()

    async def close(self) -> None:
        await self._tap.hang_up()
