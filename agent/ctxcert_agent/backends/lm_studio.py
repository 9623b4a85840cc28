"""LM Studio, which loads a model when a request names it. Its own API says what is loaded, and how."""

import asyncio
import json
import re
import time
from typing import Any, NamedTuple

from ctxcert.facts import known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert_agent.backends import evidence
from ctxcert_agent.backends.base import Description, PartOnHost
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.backends.settings import short_digest
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.wire.loose_json import dig, list_at, number_at, text_at
from ctxcert_agent.wire.reply import Message

_PROGRAM = re.compile(r"lm[- ]?studio|llmster", re.IGNORECASE)
_LOADED_OTHERWISE = (
    "This cell is the model as it was last loaded; make those settings the model's defaults in LM Studio."
)


class _Model(NamedTuple):
    """A model that writes text, in the same terms from either version of the API."""

    key: str
    family: str | None
    quantization: str | None
    trained_tokens: float | None
    config: Any  # how it was loaded; None if it is not


class LmStudio(OpenAI):
    name = "lm-studio"
    usual_port = 1234
    unloads_models = True
    how_to_widen = "raise the context length in the model's default settings, and load it again"
    how_to_keep_loaded = "load the model with `lms load`, which sets no idle limit"

    @classmethod
    def how_to_set_window(cls, tokens: int, slots: int) -> str:
        return f"load the model with `lms load --context-length {tokens}`"

    async def recognise(self) -> bool:
        if any(dig(entry, "loaded_instances") is not None for entry in await self._listed("v1", "models")):
            return True
        return any(dig(entry, "compatibility_type") for entry in await self._listed("v0", "data"))

    def is_server(self, process: LocalProcess) -> bool:
        return any(map(_PROGRAM.search, process.argv[:1]))

    async def models(self) -> list[str]:
        return list(await self._models())

    async def describe(self) -> Description:
        models = await self._models()
        model = models[self.choose_model(list(models))]
        facts = known(
            FACT_SOURCE_BACKEND,
            model_name=self.model,
            model_family=model.family,
            quantization=model.quantization,
            trained_tokens=model.trained_tokens,
            window_tokens=number_at(model.config, "context_length"),
            slots=number_at(model.config, "parallel"),
            backend_settings=short_digest(json.dumps(model.config, sort_keys=True)) if model.config else None,
        )
        is_loaded = model.config is not None
        description = Description(facts, loaded=is_loaded, is_sketch=not is_loaded, setup=repr(model[:4]))
        description.notes.append(_LOADED_OTHERWISE)
        if dig(model.config, "offload_kv_cache_to_gpu") is False:
            description.part_on_host = PartOnHost.YES
        if process := await self.server_process():
            await asyncio.to_thread(
                _add_process, description, process, model.key, [each.key for each in models.values()]
            )
        return description

    async def _models(self) -> dict[str, _Model]:
        """Return the models by the names that a request may give: each loaded instance's, or else the model's own."""
        models = {}
        for entry in await self._listed("v1", "models"):
            key = text_at(entry, "key")
            if not key or dig(entry, "type") != "llm":
                continue
            about = (text_at(entry, "architecture"), text_at(entry, "quantization", "name"))
            unloaded = _Model(key, *about, number_at(entry, "max_context_length"), config=None)
            instances = list_at(entry, "loaded_instances")
            for instance in instances:
                models[text_at(instance, "id") or key] = unloaded._replace(config=dig(instance, "config") or {})
            if not instances:
                models[key] = unloaded
        return models or await self._models_of_older_api()

    async def _models_of_older_api(self) -> dict[str, _Model]:
        models = {}
        for entry in await self._listed("v0", "data"):
            key = text_at(entry, "id")
            if key and dig(entry, "type") in ("llm", "vlm"):
                about = (text_at(entry, "arch"), text_at(entry, "quantization"))
                config = {"context_length": number_at(entry, "loaded_context_length")}
                is_loaded = dig(entry, "state") == "loaded"
                models[key] = _Model(key, *about, number_at(entry, "max_context_length"), config if is_loaded else None)
        return models

    async def _listed(self, api_version: str, key: str) -> list[Any]:
        return list_at(await self.ask_if_offered(f"/api/{api_version}/models"), key)

    async def _loaded(self) -> dict[str, _Model]:
        return {name: model for name, model in (await self._models()).items() if model.config is not None}

    async def is_loaded(self) -> bool:
        return self.model in await self._loaded()

    async def load(self) -> None:
        if not await self.is_loaded():
            started = time.monotonic()
            await self.count([Message(role="user", content="?")])
            self.load_ms = (time.monotonic() - started) * 1000

    async def begin(self, tier_tokens: int) -> int | None:
        await self.load()
        model = (await self._loaded()).get(self.model)
        window = number_at(model.config, "context_length") if model else None
        return int(window) if window else None

    async def holder_pids(self) -> list[int] | None:
        holder = (await self.describe()).holder
        return holder.pids if holder else None

    async def neighbours(self) -> list[str]:
        return [name for name in await self._loaded() if name != self.model]


def _add_process(description: Description, process: LocalProcess, key: str, keys: list[str]) -> None:
    """Add LM Studio's process. A loaded model that none of its workers has may be on a linked device."""
    if not description.loaded:
        description.process = process
        return
    workers = [(worker, evidence.weights_of(worker, key, keys)) for worker in [process, *process.descendants()]]
    holders = [(worker, weights) for worker, weights in workers if weights]
    if holders:
        description.process = process
        description.holder, description.weights = min(holders, key=lambda holder: len(holder[0].pids))
