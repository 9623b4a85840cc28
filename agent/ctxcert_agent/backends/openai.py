"""Any server with OpenAI's chat completions API."""

from collections.abc import Sequence
from typing import Any

from ctxcert.facts import known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert_agent.backends.base import Description, Route
from ctxcert_agent.backends.http import HttpBackend
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.http_stream import ChatStream
from ctxcert_agent.wire.loose_json import dig, list_at, text_at
from ctxcert_agent.wire.reply import Message


class CompletionStream(ChatStream):
    path = "/v1/chat/completions"

    def payload(self, line: bytes) -> bytes | None:
        if line.startswith(b"data:"):
            return line[5:]
        if line.startswith(b"error:"):  # llama-server's own kind of event
            return b'{"error":%s}' % line[6:]
        return line if line.startswith(b"{") else None  # an answer that is not streamed

    def event(self, at: float, event: Any) -> None:
        delta = dig(event, "choices", 0, "delta") or dig(event, "choices", 0, "message")
        self.output(at, dig(delta, "reasoning") or dig(delta, "reasoning_content"), thinking=True)
        self.output(at, dig(delta, "content"))
        reason = dig(event, "choices", 0, "finish_reason")
        if reason in ("error", "abort"):
            self.fail(Failure(pb.ERROR_KIND_BACKEND, f"the backend ended the turn with reason {reason!r}"))
        elif reason:
            self.reply.figures.ending = pb.ENDING_LENGTH if reason == "length" else pb.ENDING_STOP
        # llama-server's timings come without being asked for, and count new and cached tokens apart.
        new, cached = dig(event, "timings", "prompt_n"), dig(event, "timings", "cache_n")
        if isinstance(new, int) and isinstance(cached, int):
            self.reply.report(prompt_tokens=new + cached, reused_tokens=cached)
        self.reply.report(
            completion_tokens=dig(event, "timings", "predicted_n"),
            prefill_ms=dig(event, "timings", "prompt_ms"),
            decode_ms=dig(event, "timings", "predicted_ms"),
        )
        self.reply.report(
            prompt_tokens=dig(event, "usage", "prompt_tokens") or None,  # servers that do not count send 0
            completion_tokens=dig(event, "usage", "completion_tokens") or None,
            reused_tokens=dig(event, "usage", "prompt_tokens_details", "cached_tokens"),
        )


class OpenAI(HttpBackend):
    name = "openai"
    stream_type = CompletionStream

    async def recognise(self) -> bool:
        return isinstance(dig(await self.ask("/v1/models"), "data"), list)

    async def models(self) -> list[str]:
        return list(await self._entries())

    async def model_entry(self) -> Any:
        entries = await self._entries()
        return entries[self.choose_model(list(entries))]

    async def _entries(self) -> dict[str, Any]:
        listed = list_at(await self.ask("/v1/models"), "data")
        return {name: entry for entry in listed if (name := text_at(entry, "id"))}

    async def describe(self) -> Description:
        await self.model_entry()
        return Description(known(FACT_SOURCE_BACKEND, model_name=self.model))

    def chat_request(self, messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        """What contenox sends, and no more: a raw turn is the control for a turn through it."""
        return {
            "model": self.model,
            "messages": messages,
            "temperature": 0,
            "max_tokens": output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def route(self, tap_address: str) -> Route:
        # contenox's vllm provider is its plain chat completions client.
        return Route("vllm", self.through(tap_address))
