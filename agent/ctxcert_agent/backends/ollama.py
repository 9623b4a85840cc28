"""Ollama, on its own API. Its OpenAI routes have no timings, and reload the model with another window."""

import re
import shlex
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ctxcert.errors import ConfigError
from ctxcert.facts import digest, known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert_agent.backends import ollama_process
from ctxcert_agent.backends.base import Activity, Description, ModelCopy, Route, Think
from ctxcert_agent.backends.http import HttpBackend
from ctxcert_agent.backends.settings import whole_number
from ctxcert_agent.model.shape import shape_from_gguf_metadata
from ctxcert_agent.target import Target
from ctxcert_agent.wire.http_stream import ChatStream
from ctxcert_agent.wire.loose_json import dig, list_at, number_at, text_at
from ctxcert_agent.wire.reply import Message

_BLOB_LINE = re.compile(r"^(?:FROM|ADAPTER) (.*sha256-([0-9a-f]{64}))$", re.MULTILINE)
_NO_TEMPLATE = "{{ .Prompt }}"  # shown for a model whose prompt is rendered in some other way
_WINDOW_SUFFIX = re.compile(r"-ctx\d+$")  # of the copies that `ctxcert settings` advises
_UNLOADING_S = 1
_FALLBACK_WINDOWS = (32768, 4096)  # an automatic window steps down to these when a load runs out of memory
_YEARS_OF_A_PINNED_MODEL = 100  # with a negative keep-alive, a model expires in 292 years


class OllamaStream(ChatStream):
    """Reads an answer that has one JSON object on each line."""

    path = "/api/chat"

    def payload(self, line: bytes) -> bytes | None:
        return line

    def event(self, at: float, event: Any) -> None:
        self.output(at, dig(event, "message", "thinking"), thinking=True)
        self.output(at, dig(event, "message", "content"))
        self.tool_calls(at, list_at(event, "message", "tool_calls"))
        if not event.get("done"):
            return
        self.reply.figures.ending = pb.ENDING_LENGTH if event.get("done_reason") == "length" else pb.ENDING_STOP
        self.reply.report(
            prompt_tokens=event.get("prompt_eval_count"),  # the whole prompt, cached or not
            reused_tokens=event.get("prompt_eval_cached_count"),
            completion_tokens=event.get("eval_count"),
            load_ms=_duration_ms(event, "load_duration"),
            prefill_ms=_duration_ms(event, "prompt_eval_duration"),
            decode_ms=_duration_ms(event, "eval_duration"),
        )


def _duration_ms(event: Any, key: str) -> float | None:
    nanoseconds = number_at(event, key)
    return nanoseconds / 1e6 if nanoseconds else None


class _Blob(NamedTuple):
    """One of a model's files."""

    path: str
    sha256: str


class Ollama(HttpBackend):
    name = "ollama"
    usual_port = 11434
    how_to_add_model = "download one with `ollama pull NAME`"
    unloads_models = True
    stream_type = OllamaStream
    usual_think = Think.OFF
    think_provider = "ollama"  # contenox v0.36 does not read the capability from the server
    loads_on_demand = True
    how_to_widen = "raise OLLAMA_CONTEXT_LENGTH on the server, or num_ctx in the model's Modelfile"
    how_to_enable_tools = "use a model for which `ollama show` lists tools, or a TEMPLATE that renders .Tools"
    how_to_keep_loaded = "start the server with OLLAMA_KEEP_ALIVE=-1, and let no client send a keep_alive of 0"
    on_overflow = (
        "Warning: Ollama cuts a prompt that is over its window without an error, and no setting changes that. "
        "Only contenox's limit can refuse it, so set --chars-per-token for your densest text."
    )

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._blobs_by_model: dict[str, list[_Blob]] = {}

    @classmethod
    def splits_layers(cls, settings: str | None) -> bool:
        return True

    @classmethod
    def model_with_window(cls, model: str, tokens: int) -> ModelCopy | None:
        """Return a copy, since changing the model itself would end its certificate.

        contenox ignores a name's tag and confuses those with a path, so the copy's name has the tag in its stem.
        """
        stem = model.rpartition("/")[2].removesuffix(":latest").replace(":", "-")
        name = f"{_WINDOW_SUFFIX.sub('', stem)}-ctx{tokens}:latest"
        if name == model:
            return ModelCopy(name, [], "This model has that window already.")
        modelfile = shlex.join([f"FROM {model}", f"PARAMETER num_ctx {tokens}"])
        command = f"printf '%s\\n' {modelfile} | ollama create -f /dev/stdin -- {shlex.quote(name)}"
        explanation = "A copy of the model with this window. It shares the weights, and other models stay as they are."
        return ModelCopy(name, [command], explanation)

    async def recognise(self) -> bool:
        """Look for its list of models too, since other servers also have /api/version."""
        if text_at(await self.ask_if_offered("/api/version"), "version") is None:
            return False
        tags = await self.ask_if_offered("/api/tags")
        return isinstance(tags, dict) and "models" in tags

    async def models(self) -> list[str]:
        return [name for name, entry in (await self._tags()).items() if not _is_in_the_cloud(entry)]

    async def _tags(self) -> dict[str, Any]:
        entries = list_at(await self.ask("/api/tags"), "models")
        return {name: entry for entry in entries if (name := text_at(entry, "name"))}

    def _refuse_cloud_model(self, entry: Any) -> None:
        if _is_in_the_cloud(entry):
            raise ConfigError(f"{self.model} runs in Ollama's cloud and not on this host, so nothing is sent to it")

    async def describe(self) -> Description:
        tags = await self._tags()
        if f"{self.model}:latest" in tags:
            self.model += ":latest"
        self._refuse_cloud_model(tags.get(self.model))  # before /api/show, which would go to the cloud too
        self.choose_model([name for name, entry in tags.items() if not _is_in_the_cloud(entry)])
        shown = await self.ask("/api/show", {"model": self.model})
        self._refuse_cloud_model(shown)
        capabilities = list_at(shown, "capabilities")
        if capabilities and "completion" not in capabilities:
            raise ConfigError(f"{self.model} is not a model that writes text")
        metadata = dig(shown, "model_info") or {}
        architecture = text_at(metadata, "general.architecture")
        blobs = _blobs(shown)
        weights = blobs[0] if blobs else None
        version = text_at(await self.ask("/api/version"), "version")
        facts = known(
            FACT_SOURCE_BACKEND,
            model_name=self.model,
            backend_version=version,
            model_family=text_at(shown, "details", "family"),
            quantization=text_at(shown, "details", "quantization_level"),
            trained_tokens=number_at(metadata, f"{architecture}.context_length"),
            model_digest=f"sha256:{weights.sha256}" if weights else _manifest_digest(tags[self.model]),
            template_digest=_modelfile_digest(shown, adapters=blobs[1:]),
        )
        description = Description(facts, shape=shape_from_gguf_metadata(metadata, None), loaded=await self.is_loaded())
        parameters = _parameters(shown)
        description.gpu_layer_limit = whole_number(parameters.get("num_gpu"))
        process = await self.server_process()
        if "num_ctx" not in parameters and not (process and process.variable("OLLAMA_CONTEXT_LENGTH")):
            description.traits.fallback_windows.extend(_FALLBACK_WINDOWS)
        if process:
            ollama_process.add_process(description, process, version)
            description.weights = process.file(weights.path) if weights else None
            description.holder = ollama_process.runner_of(process, weights.path if weights else self.model)
            if description.holder is None and await self.neighbours():
                description.loaded = False  # so that their devices are not taken for its own
        return description

    async def set_thinking(self, on: bool) -> None:
        """Ask for thinking by saying nothing. A model then thinks if it can, whereas `true` is refused if it cannot."""
        self.think = Think.AUTO if on else Think.OFF

    def chat_request(self, messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        """Return a request without num_ctx. contenox sends none, so the window is the server's own."""
        request: dict[str, Any] = {
            "model": self.model,
            "messages": messages,
            "options": {"temperature": 0, "num_predict": output_tokens},
            # Without this, it silently cuts a long prompt. `shift` is not sent: a change of it reloads the model.
            "truncate": False,
        }
        if self.think is Think.OFF:
            request["think"] = False
        return request

    def route(self, tap_address: str) -> Route:
        return Route("ollama", self.url_through(tap_address), think=self.think, think_provider=self.think_provider)

    async def template_opens_reasoning(self) -> bool | None:
        """Return False for a template without the tag. Ollama shows only the source, which cannot prove the rest."""
        template = text_at(await self.ask_if_offered("/api/show", {"model": self.model}), "template")
        if not template or template.strip() == _NO_TEMPLATE or "<think>" in template:
            return None
        return False

    async def load(self) -> None:
        if await self.is_loaded():
            return
        started = time.monotonic()
        await self.ask("/api/chat", {"model": self.model, "messages": []}, self.load_limit_ms / 1000)
        self.load_ms = (time.monotonic() - started) * 1000

    async def begin(self, tier_tokens: int) -> int | None:
        await self.load()
        observed = await self.observe()
        return observed.window_tokens or None

    async def is_loaded(self) -> bool:
        loaded = await self._loaded_models()
        return self.model in loaded and not _is_unloading(loaded[self.model])

    async def neighbours(self) -> list[str]:
        """Return them even if ours is loaded too, since Ollama does not say whether they are working."""
        return [name for name in await self._loaded_models() if name != self.model]

    async def activity(self) -> Activity:
        """Mark the use by the times at which the loaded models expire. The end of each request sets one anew."""
        loaded = await self._loaded_models()
        if self.model not in loaded:
            return Activity(obstacle="the model is not loaded")
        if not _is_pinned(loaded[self.model]):
            return Activity(obstacle="a check would keep the model from unloading; OLLAMA_KEEP_ALIVE=-1 pins it")
        expiries = sorted(text_at(entry, "expires_at") or "" for entry in loaded.values())
        return Activity(mark=repr(expiries), hides_requests=True)

    async def observe(self) -> pb.Sample:
        loaded = await self._loaded_models()
        entry = loaded.get(self.model)
        window = int(number_at(entry, "context_length") or 0)
        sample = pb.Sample(window_tokens=window or None)
        total_bytes = number_at(entry, "size")
        accelerator_bytes = number_at(entry, "size_vram")
        if total_bytes and accelerator_bytes is not None:
            sample.placement.accelerator_share = min(1, accelerator_bytes / total_bytes)
            sample.placement.accelerator_bytes = accelerator_bytes
        return sample

    async def _loaded_models(self) -> dict[str, Any]:
        """Return the entries of /api/ps by model name, with our model under our name for it.

        Models with the same files share a runner, which keeps the name that it was first loaded by.
        """
        loaded = {}
        for entry in list_at(await self.ask("/api/ps"), "models"):
            name = text_at(entry, "name") or ""
            if name != self.model and await self._has_our_files(name):
                name = self.model
            loaded[name] = entry
        return loaded

    async def _has_our_files(self, model: str) -> bool:
        theirs = await self._blobs_of(model)
        ours = await self._blobs_of(self.model)
        return bool(ours) and theirs == ours

    async def _blobs_of(self, model: str) -> list[_Blob]:
        if model not in self._blobs_by_model:
            shown = await self.ask_if_offered("/api/show", {"model": model})
            self._blobs_by_model[model] = _blobs(shown)
        return self._blobs_by_model[model]


def _is_in_the_cloud(entry: Any) -> bool:
    return bool(dig(entry, "remote_host") or dig(entry, "remote_model"))


def _manifest_digest(entry: Any) -> str | None:
    """Return the digest of the manifest, which lists that of each tensor. An MLX model has no one file of weights."""
    sha256 = text_at(entry, "digest")
    return f"sha256:{sha256}" if sha256 and text_at(entry, "details", "format") == "safetensors" else None


def _parameters(shown: Any) -> dict[str, str]:
    """Return the Modelfile's parameters, each with its last value."""
    lines = [line.split() for line in (text_at(shown, "parameters") or "").splitlines()]
    return {words[0]: words[-1] for words in lines if words}


def _is_pinned(entry: Any) -> bool:
    """Return whether a model in /api/ps stays loaded for ever."""
    year = whole_number((text_at(entry, "expires_at") or "")[:4])
    return year is not None and year > datetime.now(UTC).year + _YEARS_OF_A_PINNED_MODEL


def _is_unloading(entry: Any) -> bool:
    """Return whether a model in /api/ps expires just now. With a keep_alive of 0 it is listed until it has gone.

    A time that is further back comes from a clock that differs from ours, and shows nothing.
    """
    try:
        expires_at = datetime.fromisoformat(text_at(entry, "expires_at") or "")
    except ValueError:
        return False
    return expires_at.tzinfo is not None and abs((expires_at - datetime.now(UTC)).total_seconds()) < _UNLOADING_S


def _blobs(shown: Any) -> list[_Blob]:
    """Return the model's files, the weights first. The digest in /api/tags is only that of the manifest."""
    modelfile = text_at(shown, "modelfile") or ""
    return [_Blob(path, sha256) for path, sha256 in _BLOB_LINE.findall(modelfile)]


def _modelfile_digest(shown: Any, adapters: list[_Blob]) -> str:
    """Return a digest of the template and the rest of the Modelfile, which decides the window and the answers too."""
    prompting = [dig(shown, key) for key in ("template", "system", "messages")]
    lines = (text_at(shown, "parameters") or "").splitlines()
    parameters = sorted(" ".join(line.split()) for line in lines)
    adapter_digests = [adapter.sha256 for adapter in adapters]
    return digest(repr([prompting, parameters, adapter_digests]))
