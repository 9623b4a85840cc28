"""Any server with OpenAI's chat completions API."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctxcert.facts import known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND, FACT_SOURCE_PROCESS
from ctxcert_agent.backends import evidence
from ctxcert_agent.backends.base import Description, PartOnHost, Route, Think
from ctxcert_agent.backends.http import HttpBackend
from ctxcert_agent.backends.server_files import is_only_snapshot, model_folder
from ctxcert_agent.backends.settings import mentions_host_memory, settings_of, short_digest
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target
from ctxcert_agent.wire.http_stream import ChatStream
from ctxcert_agent.wire.loose_json import dig, list_at, number_at, text_at
from ctxcert_agent.wire.reply import Message, Reply

_EFFORTS = {Think.OFF: "none", Think.ON: "medium"}


def thinking_fields(think: Think) -> dict[str, Any]:
    """Return what contenox's vllm provider adds to a request for this setting."""
    if think is Think.AUTO:
        return {}
    return {"reasoning_effort": _EFFORTS[think], "chat_template_kwargs": {"enable_thinking": think is Think.ON}}


class CompletionStream(ChatStream):
    """Reads a chat completion, streamed as server-sent events or sent whole."""

    path = "/v1/chat/completions"

    def payload(self, line: bytes) -> bytes | None:
        if line.startswith(b"data:"):
            return line.removeprefix(b"data:")
        if line.startswith(b"error:"):  # llama-server's own kind of event
            return b'{"error":%s}' % line.removeprefix(b"error:")
        if line.startswith(b"{"):  # an answer that is not streamed
            return line
        return None

    def event(self, at: float, event: Any) -> None:
        choice = dig(event, "choices", 0)
        delta = dig(choice, "delta") or dig(choice, "message")
        self.output(at, dig(delta, "reasoning") or dig(delta, "reasoning_content"), thinking=True)
        self.output(at, dig(delta, "content"))
        self.tool_calls(at, list_at(delta, "tool_calls"))
        reason = dig(choice, "finish_reason")
        if reason in ("error", "abort"):
            self.fail(Failure(pb.ERROR_KIND_BACKEND, f"the backend ended the turn with reason {reason!r}"))
        elif reason:
            self.reply.figures.ending = pb.ENDING_LENGTH if reason == "length" else pb.ENDING_STOP
        if timings := dig(event, "timings"):
            self._read_timings(timings)
        if usage := dig(event, "usage"):
            self._read_usage(usage)

    def _read_timings(self, timings: Any) -> None:
        """Read llama-server's timings, which come without being asked for and count new and cached tokens apart."""
        new_tokens = dig(timings, "prompt_n")
        cached_tokens = dig(timings, "cache_n")
        if isinstance(new_tokens, int) and isinstance(cached_tokens, int):
            self.reply.report(prompt_tokens=new_tokens + cached_tokens, reused_tokens=cached_tokens)
        self.reply.report(
            completion_tokens=dig(timings, "predicted_n"),
            prefill_ms=dig(timings, "prompt_ms"),
            decode_ms=dig(timings, "predicted_ms"),
        )

    def _read_usage(self, usage: Any) -> None:
        self.reply.report(
            prompt_tokens=dig(usage, "prompt_tokens") or None,  # servers that do not count send 0
            completion_tokens=dig(usage, "completion_tokens") or None,
            reused_tokens=dig(usage, "prompt_tokens_details", "cached_tokens"),
        )
        if self.reply.figures.reused_tokens > self.reply.figures.prompt_tokens:  # so the count leaves them out
            self.reply.figures.prompt_tokens += self.reply.figures.reused_tokens
        if number_at(usage, "completion_tokens_details", "reasoning_tokens"):  # some servers hide the reasoning itself
            self.reply.figures.reasoned = True


class OpenAI(HttpBackend):
    """A server of which only the API is known. It is also the base of the backends that extend that API."""

    name = "openai"
    stream_type = CompletionStream
    think_provider = "vllm"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._counts_cached_tokens = False  # True once they have been seen to be part of prompt_tokens

    async def recognise(self) -> bool:
        return isinstance(dig(await self.ask("/v1/models"), "data"), list)

    async def lists_models_of(self, owner: str) -> bool:
        """Return whether /v1/models names this owner, which most servers set to their own name."""
        entries = list_at(await self.ask_if_offered("/v1/models"), "data")
        return any(text_at(entry, "owned_by") == owner for entry in entries)

    def is_server(self, process: LocalProcess) -> bool:
        return evidence.runs_a_model(process)

    async def models(self) -> list[str]:
        return list(await self._model_entries())

    async def model_entry(self) -> Any:
        """Choose the model, and return its entry in /v1/models."""
        entry, _ = await self.entry_and_models()
        return entry

    async def entry_and_models(self) -> tuple[Any, list[str]]:
        """Choose the model, and return its entry in /v1/models and the names of all models there."""
        entries = await self._model_entries()
        served = list(entries)
        return entries[self.choose_model(served)], served

    async def _model_entries(self) -> dict[str, Any]:
        entries = {}
        for entry in list_at(await self.ask("/v1/models"), "data"):
            if name := text_at(entry, "id"):
                entries[name] = entry
        return entries

    async def describe(self) -> Description:
        entry, served = await self.entry_and_models()
        facts = known(FACT_SOURCE_BACKEND, model_name=self.model, window_tokens=await self._stated_window(entry))
        description = Description(facts)
        if process := await self.server_process():
            weights = await asyncio.to_thread(evidence.weights_of, process, self.model, served)
            if not weights and process.runs("mlx_lm"):  # it loads whichever cached repository a request names
                weights = model_folder(process, self.model)
            add_unknown_program(description, process, weights)
            # It may let go of its files while it is idle.
            description.setup = f"{process.instance} {facts.get('window_tokens')}"
            description.is_sketch = weights is None
        return description

    async def _stated_window(self, entry: Any) -> float | None:
        """Return the window if the server states it. A model's `context_length` is often only the trained one."""
        if text_at(entry, "owned_by") == "tabbyAPI":
            return number_at(await self.ask_if_offered("/props"), "default_generation_settings", "n_ctx")
        return number_at(entry, "max_model_len")

    def chat_request(self, messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        """Return what contenox sends, and no more: a raw turn is the control for a turn through contenox."""
        return {
            "model": self.model,
            "messages": messages,
            "temperature": 0,
            "max_tokens": output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **thinking_fields(self.think),
        }

    async def count(self, messages: Sequence[Message]) -> int | None:
        """Count by a turn. If the server refuses the fields that switch thinking, go on without them.

        Such a server must still be measured, and the record says whether the model then reasoned.
        """
        try:
            return await self._count_by_turn(self.chat_request(messages, 1))
        except Failure as failure:
            if failure.kind != pb.ERROR_KIND_UNSUPPORTED or self.think is Think.AUTO:
                raise
        self.think = Think.AUTO
        return await self._count_by_turn(self.chat_request(messages, 1))

    async def count_with_tools(self, messages: Sequence[Any], tools: Sequence[Any]) -> int | None:
        return await self._count_by_turn(self.chat_request(messages, 1) | {"tools": tools})

    async def _count_by_turn(self, request: dict[str, Any]) -> int | None:
        """Return a prompt's whole size, also on a server whose count leaves cached tokens out.

        Such a server gives a smaller count when the same prompt is sent again, and more of it is cached.
        """
        first = await self._figures_of(request)
        if not first.reused_tokens or self._counts_cached_tokens:
            return first.prompt_tokens or None
        again = await self._figures_of(request)
        if again.reused_tokens > first.reused_tokens and again.prompt_tokens == first.prompt_tokens:
            self._counts_cached_tokens = first.reused_tokens <= again.reused_tokens / 2
        return max(first.prompt_tokens, again.prompt_tokens)

    async def _figures_of(self, request: dict[str, Any]) -> pb.Sample:
        reply = await self.send_chat(request, Reply(0), lambda _: None)
        if reply.failure:
            raise reply.failure
        return reply.figures

    def route(self, tap_address: str) -> Route:
        # contenox's vllm provider is its plain chat completions client.
        return Route("vllm", self.url_through(tap_address), think=self.think, think_provider=self.think_provider)


def add_unknown_program(description: Description, process: LocalProcess, weights: Path | None) -> None:
    """Add a server whose options we do not know. They may hold anything, so only their digest is published."""
    settings = settings_of(process, "GGML_")
    description.process = process
    description.weights = weights
    description.weights_downloaded = is_only_snapshot(weights)
    description.facts |= known(FACT_SOURCE_PROCESS, backend_settings=short_digest(settings))
    description.part_on_host = PartOnHost.MAYBE if mentions_host_memory(settings) else PartOnHost.NO
    # Servers that are not built on llama.cpp reserve most of a GPU, whatever they put in it.
    description.traits.memory_shows_no_placement = weights is None or weights.suffix != ".gguf"
