"""llama-swap, which starts another server for each model and passes requests on to it."""

import asyncio
import contextlib
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from yarl import URL

from ctxcert.errors import ConfigError
from ctxcert.facts import known, text_of
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert_agent.backends import server_files
from ctxcert_agent.backends.base import Description, Swapped
from ctxcert_agent.backends.llama_server import LlamaServer
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.backends.settings import mentions_host_memory, settings_of
from ctxcert_agent.backends.sglang import Sglang
from ctxcert_agent.backends.vllm import Vllm
from ctxcert_agent.processes.address import find_behind
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target
from ctxcert_agent.wire.loose_json import dig, list_at, text_at

_KNOWN_UPSTREAMS = (LlamaServer, Vllm, Sglang)
_INHERITED = ("LLAMA_ARG_", "GGML_", "VLLM_", "SGLANG_", "CUDA_VISIBLE_", "HIP_VISIBLE_")


class LlamaSwap(OpenAI):
    name = "llama-swap"
    usual_port = 8080
    unloads_models = True
    how_to_widen = "raise the context length in the model's cmd"
    how_to_keep_loaded = "remove the model's ttl, and put it in a group that is not swapped out"

    async def recognise(self) -> bool:
        return await self.lists_models_of("llama-swap")

    def is_server(self, process: LocalProcess) -> bool:
        return process.runs("llama-swap")

    async def models(self) -> list[str]:
        return [name for name, entry in (await self._model_entries()).items() if _is_own_model(entry)]

    async def describe(self) -> Description:
        entries = await self._model_entries()
        if self.model in entries and not _is_own_model(entries[self.model]):
            raise ConfigError(f"llama-swap passes {self.model} on to another name or host; certify that model itself")
        self.choose_model(await self.models())
        swap = await self.server_process()
        running = (await self._running()).get(self.model)
        if _is_ready(running):
            description = await self._describe_upstream(running, swap)
            description.holder = description.process
            description.process = swap if description.holder else None
        else:
            description = Description({}, process=swap)
        description.facts |= known(FACT_SOURCE_BACKEND, model_name=self.model)
        description.loaded = _is_ready(running)
        description.is_sketch = not _is_ready(running) or description.is_sketch
        description.setup = repr([await self._version(), _setup_of(swap, self.model) if swap else None])
        return description

    async def _describe_upstream(self, running: Any, swap: LocalProcess | None) -> Description:
        """Describe the server that has the model. Each question restarts its ttl, so none is asked twice."""
        child = await self._child(running, swap)
        # Where the process cannot be seen, the answers are kept for a day.
        this_start = child.instance if child else f"{dig(running, 'cmd')} {datetime.now(UTC).date()}"
        target = replace(self.target, url=self.url_of(f"/upstream/{quote(self.model)}"), model=None)
        try:
            upstream = await self._upstream(target, child, this_start)
            description = await upstream.describe()
        finally:
            now = (await self._running()).get(self.model)
            child_now = await self._child(now, swap)
            if not _is_ready(now) or (child and child.instance) != (child_now and child_now.instance):
                raise Swapped
        if version := text_of(description.facts, "backend_version"):
            description.facts["backend_version"].text = f"{upstream.name} {version}"
        # They are the upstream's traits that count.
        settings = text_of(description.facts, "backend_settings")
        description.traits.kv_per_slot = upstream.has_kv_per_slot(settings)
        description.traits.splits_layers = upstream.splits_layers(settings)
        description.traits.part_on_host = child is None and mentions_host_memory(text_at(running, "cmd") or "")
        return description

    async def _upstream(self, target: Target, child: LocalProcess | None, this_start: str) -> OpenAI:
        for kind in (*_KNOWN_UPSTREAMS, OpenAI):
            upstream = kind(target)
            upstream.behind(child, this_start)
            if kind is OpenAI or await upstream.recognise():
                break
        if self.model in await upstream.models():
            upstream.model = self.model
        return upstream

    async def _child(self, running: Any, swap: LocalProcess | None) -> LocalProcess | None:
        def is_server(process: LocalProcess) -> bool:
            return any(kind(self.target).is_server(process) for kind in (*_KNOWN_UPSTREAMS, OpenAI))

        with contextlib.suppress(ValueError):
            proxy = URL(text_at(running, "proxy") or "")
            if swap and proxy.host and proxy.port:
                return await asyncio.to_thread(find_behind, swap, proxy.host, proxy.port, is_server)
        return None

    async def _version(self) -> str | None:
        return text_at(await self.ask_if_offered("/api/version"), "version")

    async def _running(self) -> dict[str, Any]:
        entries = list_at(await self.ask("/running"), "running")
        return {name: entry for entry in entries if (name := text_at(entry, "model"))}

    async def is_loaded(self) -> bool:
        return _is_ready((await self._running()).get(self.model))

    async def load(self) -> None:
        if not await self.is_loaded():
            started = time.monotonic()
            await self.ask(f"/upstream/{quote(self.model)}/v1/models", limit_s=self.load_limit_ms / 1000)
            self.load_ms = (time.monotonic() - started) * 1000

    async def begin(self, tier_tokens: int) -> int | None:
        await self.load()
        window = (await self.describe()).facts.get("window_tokens")
        return int(window.number) if window else None

    async def holder_pids(self) -> list[int] | None:
        child = await self._child((await self._running()).get(self.model), await self.server_process())
        return child.pids if child else None

    async def neighbours(self) -> list[str]:
        """Return them even if ours is loaded too, since llama-swap does not say whether they are working."""
        return [name for name in await self._running() if name != self.model]


def _is_ready(running: Any) -> bool:
    return text_at(running, "state") == "ready"


def _is_own_model(entry: Any) -> bool:
    """Return False for an alias, a peer's model, and a name that stands for whichever model a rule picks."""
    about = dig(entry, "meta", "llamaswap")
    return dig(about, "type") in (None, "model") and not dig(about, "peerID")


def _setup_of(swap: LocalProcess, model: str) -> list[Any]:
    """Return all that decides how a model is started: its config, the files that it names, and what it inherits."""
    config = _config_of(swap, model)
    texts = [str(value) for part in config if isinstance(part, dict) for value in part.values()]
    inherited = settings_of(replace(swap, argv=[]), *_INHERITED)
    return [config, server_files.stamps(swap, " ".join(texts).split()), inherited]


def _config_of(swap: LocalProcess, model: str) -> list[Any]:
    """Return the parts of the config that decide how a model is started. The API shows them only while it runs."""
    names = [swap.flag("-config", "--config") or "config.yaml"]
    folder_name = swap.flag("-config-dir", "--config-dir")
    if folder_name and (folder := swap.file(folder_name)):
        names += [swap.name_of(path) for path in sorted(folder.glob("*.y*ml"))]
    parts = []
    for name in names:
        with contextlib.suppress(server_files.Unsettled):
            config = server_files.parse_yaml(server_files.text_of_file(swap, name), name)
            if own := dig(config, "models", model):
                parts.append(own)
            if macros := config.get("macros"):
                parts.append(macros)
    return parts
