"""Ollama, on its own API: its OpenAI routes have no timings, and reload the model with another window."""

import re
import time
from collections.abc import Sequence
from typing import Any

from ctxcert.errors import ConfigError
from ctxcert.facts import Facts, digest, known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND, FACT_SOURCE_PROCESS
from ctxcert_agent.backends.base import Description, Route
from ctxcert_agent.backends.http import HttpBackend
from ctxcert_agent.backends.settings import settings_of
from ctxcert_agent.model.shape import shape_from_gguf_metadata
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target
from ctxcert_agent.wire.http_stream import ChatStream
from ctxcert_agent.wire.loose_json import dig, list_at, number_at, text_at
from ctxcert_agent.wire.reply import Message


class OllamaStream(ChatStream):
    path = "/api/chat"

    def payload(self, line: bytes) -> bytes | None:
        return line

    def event(self, at: float, event: Any) -> None:
        self.output(at, dig(event, "message", "thinking"), thinking=True)
        self.output(at, dig(event, "message", "content"))
        if not event.get("done"):
            return
        self.reply.figures.ending = pb.ENDING_LENGTH if event.get("done_reason") == "length" else pb.ENDING_STOP
        self.reply.report(
            prompt_tokens=event.get("prompt_eval_count"),  # the whole prompt, cached or not
            reused_tokens=event.get("prompt_eval_cached_count"),
            completion_tokens=event.get("eval_count"),
            load_ms=_ms(event, "load_duration"),
            prefill_ms=_ms(event, "prompt_eval_duration"),
            decode_ms=_ms(event, "eval_duration"),
        )


def _ms(event: Any, key: str) -> float | None:
    nanoseconds = number_at(event, key)
    return nanoseconds / 1e6 if nanoseconds else None


def _blobs(shown: Any) -> list[tuple[str, str]]:
    """Path and SHA-256 of each file, the weights first. The digest in /api/tags is only the manifest's."""
    return re.findall(r"^(?:FROM|ADAPTER) (.*sha256-([0-9a-f]{64}))$", text_at(shown, "modelfile") or "", re.M)


class Ollama(HttpBackend):
    name = "ollama"
    usual_port = 11434
    stream_type = OllamaStream

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._files: dict[str, list[tuple[str, str]]] = {}

    async def recognise(self) -> bool:
        return text_at(await self.ask_if_offered("/api/version"), "version") is not None

    async def models(self) -> list[str]:
        return [name for entry in list_at(await self.ask("/api/tags"), "models") if (name := text_at(entry, "name"))]

    async def describe(self) -> Description:
        models = await self.models()
        if f"{self.model}:latest" in models:
            self.model += ":latest"
        shown = await self.ask("/api/show", {"model": self.choose_model(models)})
        if "completion" not in (list_at(shown, "capabilities") or ["completion"]):
            raise ConfigError(f"{self.model} is not a model that writes text")
        info = dig(shown, "model_info") or {}
        blobs = _blobs(shown)
        parameters = sorted(" ".join(line.split()) for line in (text_at(shown, "parameters") or "").splitlines())
        prompting = [dig(shown, key) for key in ("template", "system", "messages")]
        facts = known(
            FACT_SOURCE_BACKEND,
            model_name=self.model,
            backend_version=text_at(await self.ask("/api/version"), "version"),
            model_family=text_at(shown, "details", "family"),
            quantization=text_at(shown, "details", "quantization_level"),
            trained_tokens=number_at(info, f"{text_at(info, 'general.architecture')}.context_length"),
            model_digest=f"sha256:{blobs[0][1]}" if blobs else None,
            # The Modelfile decides the window and the answers as much as the template does.
            template_digest=digest(repr([prompting, parameters, [blob[1] for blob in blobs[1:]]])),
        )
        description = Description(facts, shape=shape_from_gguf_metadata(info, None), loaded=await self.is_loaded())
        process = self.listener("ollama")
        if process and process.runs("ollama") and not dig(shown, "remote_host"):
            description.process = process
            description.weights = process.file(blobs[0][0]) if blobs else None
            facts |= _process_facts(process)
        return description

    def chat_request(self, messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        """No num_ctx, since contenox sends none: the window is the server's own."""
        options = {"temperature": 0, "num_predict": output_tokens}
        # Unless told not to, it cuts a long prompt and writes on past the window without a word.
        no_silent_loss = {"truncate": False, "shift": False}
        return {"model": self.model, "messages": messages, "think": False, "options": options} | no_silent_loss

    def route(self, tap_address: str) -> Route:
        return Route("ollama", self.through(tap_address))

    async def load(self) -> None:
        if not await self.is_loaded():
            started = time.monotonic()
            await self.ask("/api/chat", {"model": self.model, "messages": []}, self.load_limit_ms / 1000)
            self.load_ms = (time.monotonic() - started) * 1000

    async def begin(self, tier_tokens: int) -> int | None:
        await self.load()
        return (await self.observe()).window_tokens or None

    async def is_loaded(self) -> bool:
        return self.model in await self._resident()

    async def has_user(self) -> bool:
        """It does not say whether it is working. Loading our model could push another one out, though."""
        return bool((await self._resident()).keys() - {self.model})

    async def observe(self) -> pb.Sample:
        entry = (await self._resident()).get(self.model)
        sample = pb.Sample(window_tokens=int(number_at(entry, "context_length") or 0) or None)
        size, on_accelerator = number_at(entry, "size"), number_at(entry, "size_vram")
        if size and on_accelerator is not None:
            sample.placement.accelerator_share = min(1, on_accelerator / size)
            sample.placement.accelerator_bytes = on_accelerator
        return sample

    async def _resident(self) -> dict[str, Any]:
        """Models with the same files share a runner, which keeps the name that it was first loaded by."""
        resident = {}
        for entry in list_at(await self.ask("/api/ps"), "models"):
            name = text_at(entry, "name") or ""
            is_ours = name == self.model or await self._files_of(name) == await self._files_of(self.model) != []
            resident[self.model if is_ours else name] = entry
        return resident

    async def _files_of(self, model: str) -> list[tuple[str, str]]:
        if model not in self._files:
            self._files[model] = _blobs(await self.ask_if_offered("/api/show", {"model": model}))
        return self._files[model]


def _process_facts(process: LocalProcess) -> Facts:
    env = process.environment
    if env is None:
        return {}
    precision: str | None = env.get("OLLAMA_KV_CACHE_TYPE") or "f16"
    # A quantised cache is granted only with flash attention, which is otherwise decided model by model.
    if precision != "f16" and env.get("OLLAMA_FLASH_ATTENTION", "").lower() not in ("1", "true"):
        precision = None
    parallel = env.get("OLLAMA_NUM_PARALLEL", "")
    return known(
        FACT_SOURCE_PROCESS,
        kv_precision=precision,
        slots=int(parallel) if parallel.isdecimal() else None,
        backend_settings=settings_of(process, "OLLAMA_", "GGML_"),
    )
