"""A long-lived `contenox acp`, driven as an editor drives it: JSON-RPC, one message to a line."""

import asyncio
import itertools
import json
import time
from typing import Any, ClassVar

from ctxcert.v1 import sample_pb2 as pb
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
    kind: ClassVar[pb.Caller.ValueType] = pb.CALLER_ACP

    def __init__(self, contenox: Contenox, tap: Tap) -> None:
        self._contenox = contenox
        self._tap = tap
        self._child: Child | None = None
        self._ids = itertools.count(1)
        self._session = ""

    async def open(self, stable: str, output_tokens: int) -> None:
        """The chain is read once, so another stable context needs another process."""
        self._contenox.reset(stable, output_tokens)
        self._child = await self._contenox.start_acp()
        await self._set_up("initialize", {"protocolVersion": 1, "clientCapabilities": {}})

    async def forget(self) -> None:
        result = await self._set_up("session/new", {"cwd": str(self._contenox.home), "mcpServers": []})
        self._session = dig(result, "sessionId")

    async def turn(self, text: str, on_output: OnOutput) -> None:
        prompt = {"sessionId": self._session, "prompt": [{"type": "text", "text": text}]}
        await self._call("session/prompt", prompt, on_output)

    def exchanges(self) -> list[Reply]:
        return self._tap.take()

    async def close(self) -> None:
        if self._child:
            await self._child.stop()
            self._child = None
        await self._tap.hang_up()

    async def _set_up(self, method: str, params: object) -> Any:
        try:
            async with asyncio.timeout(_SETUP_LIMIT_S):
                return await self._call(method, params, lambda _: None)
        except TimeoutError:
            raise Failure(pb.ERROR_KIND_SETUP, f"contenox did not answer {method} in {_SETUP_LIMIT_S} s") from None
        except Failure as failure:
            raise Failure(pb.ERROR_KIND_SETUP, str(failure)) from None

    async def _call(self, method: str, params: object, on_output: OnOutput) -> Any:
        assert self._child
        call_id = next(self._ids)
        self._send({"id": call_id, "method": method, "params": params})
        while line := await self._child.stdout.readline():
            at, message = time.monotonic(), parse(line)
            if dig(message, "method") is None and dig(message, "id") == call_id:
                if error := dig(message, "error"):
                    raise Failure(pb.ERROR_KIND_CALLER, f"contenox said: {dig(error, 'message')}")
                return dig(message, "result")
            if dig(message, "method") and dig(message, "id") is not None:
                # It asks for a permission or a file. A measurement grants nothing.
                self._send({"id": message["id"], "error": {"code": -32601, "message": "not offered"}})
            elif dig(message, "params", "sessionId") == self._session and (output := _output(at, message)):
                on_output(output)
        raise Failure(pb.ERROR_KIND_CALLER, f"contenox acp exited: {await self._child.last_words()}")

    def _send(self, message: dict[str, object]) -> None:
        assert self._child
        assert self._child.process.stdin
        self._child.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def _output(at: float, message: Any) -> Output | None:
    update = dig(message, "params", "update")
    thinking = _IS_THINKING.get(text_at(update, "sessionUpdate") or "")
    text = text_at(update, "content", "text")
    if thinking is None or not text or text.lstrip().startswith(_CAP_NOTICE):
        return None
    return Output(at, text, thinking)
