"""llama.cpp's server, with one model or as a router that starts one child for each."""

import asyncio
import re
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from ctxcert.facts import digest, known, value_of
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.cell_pb2 import Capacity
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert_agent.backends import llama_options, llama_router
from ctxcert_agent.backends.base import Activity, Description, Swapped, Think
from ctxcert_agent.backends.openai import OpenAI, thinking_fields
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target
from ctxcert_agent.wire.loose_json import dig, list_at, number_at, parse, text_at
from ctxcert_agent.wire.reply import Message, ends_in_open_thought

_SPLITS_TENSORS = re.compile(r"[= ](row|tensor)\b")  # the values of --split-mode that read devices side by side
_SPECULATIVE = {True: "on", False: "off"}
_CHILD_IS_GONE = (pb.ERROR_KIND_UNSUPPORTED, pb.ERROR_KIND_BACKEND)  # a router then answers 400 or 500
_LONGEST_LOAD_S = 600
_LOAD_POLL_S = 0.1


class LlamaServer(OpenAI):
    name = "llama-server"
    usual_port = 8080
    unloads_models = True
    counts_for_free = True
    load_limit_ms = 60_000  # it loads its model before it serves
    how_to_enable_tools = "start it with --jinja, and with --chat-template-file if the model's template lists no tools"
    how_to_widen = "raise --ctx-size or lower --parallel"
    on_overflow = "llama-server refuses a prompt that is over its own window, and cuts nothing."

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._own_props: Any = None  # as first read

    @classmethod
    def splits_layers(cls, settings: str | None) -> bool:
        return settings is not None and not _SPLITS_TENSORS.search(settings)

    @classmethod
    def how_to_set_window(cls, tokens: int, slots: int) -> str:
        return f"start it with --ctx-size {tokens * slots} --parallel {slots}"

    async def recognise(self) -> bool:
        """Look for the build too, since TabbyAPI and KoboldCpp copy the rest of /props."""
        props = await self.ask_if_offered("/props")
        if dig(props, "default_generation_settings") is None:
            return False
        return dig(props, "build_info") is not None or await self.lists_models_of("llamacpp")

    def is_server(self, process: LocalProcess) -> bool:
        if process.flag("--rpc", env="LLAMA_ARG_RPC"):
            return False  # the devices belong to other hosts
        is_unified_program = process.runs("llama") and process.argv[1:2] in (["serve"], ["server"])
        return process.runs("llama-server") or is_unified_program or (process.flag("--model") or "").endswith(".gguf")

    async def describe(self) -> Description:
        entry = await self.model_entry()
        process = await self.server_process()
        if not await self._is_router():
            return await self._describe_loaded(entry, process)
        holder = llama_router.child_of(process, entry)
        if llama_router.is_running(entry):
            description = await self._describe_child(entry, holder)
            description.loaded = not description.is_sketch
        else:
            description = Description(known(FACT_SOURCE_BACKEND, model_name=self.model), loaded=False, is_sketch=True)
        if description.process or not llama_router.is_running(entry):
            description.holder = description.process
            description.process = process
        description.setup = llama_router.setup_of(process, entry, text_at(self._own_props, "build_info"))
        return description

    async def _describe_child(self, entry: Any, child: LocalProcess | None) -> Description:
        """Describe a router's child, which another user's request may push out at any moment."""
        try:
            description = await self._describe_loaded(entry, child)
        except Failure as failure:
            raise Swapped if failure.kind in _CHILD_IS_GONE else failure from None
        if dig(await self.model_entry(), "status") != dig(entry, "status"):
            raise Swapped
        return description

    async def _describe_loaded(self, entry: Any, process: LocalProcess | None) -> Description:
        """Describe a server that has its model, though it may have gone to sleep."""
        props = await self._props()
        build = text_at(props, "build_info")
        template = text_at(props, "chat_template")
        model_path = text_at(props, "model_path")
        facts = known(
            FACT_SOURCE_BACKEND,
            model_name=self.model,
            backend_version=None if build == "b0-unknown" else build,
            window_tokens=_slot_window(props),
            slots=number_at(props, "total_slots"),
            trained_tokens=number_at(entry, "meta", "n_ctx_train"),
            quantization=text_at(props, "model_ftype"),
            template_digest=digest(template) if template else None,
        )
        description = Description(facts, Capacity(weights_bytes=number_at(entry, "meta", "size")))
        if process and model_path:
            description.process = process
            description.weights = process.file(model_path)
            llama_options.add_options(description, process)
        if "is_sleeping" in props and (process is None or _sleeps(process)):
            description.setup = repr([model_path, sorted((name, value_of(fact)) for name, fact in facts.items())])
            description.is_sketch = bool(props["is_sleeping"])
            description.loaded = not description.is_sketch
        if not description.is_sketch:
            description.facts |= known(FACT_SOURCE_BACKEND, speculative=await self._speculative(props, process))
        return description

    async def _speculative(self, props: Any, process: LocalProcess | None) -> str | None:
        """Read it from /slots, which keeps a server from sleeping. So that is asked once for each start."""
        this_start = process.instance if process else text_at(props, "media_marker")  # the marker is random
        if this_start and "is_sleeping" in props:
            status, text = await self.fetch_once(await self._path_for_model("/slots"), this_start)
            if status in (200, 404, 501):
                return _SPECULATIVE.get(dig(parse(text), 0, "speculative"))
        return _SPECULATIVE.get(dig(await self._slots(), 0, "speculative"))

    async def _is_router(self) -> bool:
        if self._own_props is None:
            self._own_props = await self.ask("/props")
        return text_at(self._own_props, "role") == "router"

    async def _path_for_model(self, path: str) -> str:
        """Return a path that a router passes to the model's child, without starting one."""
        if not await self._is_router():
            return path
        return f"{path}?{urlencode({'model': self.model, 'autoload': 'false'})}"

    async def _props(self) -> dict[str, Any]:
        props = await self.ask(await self._path_for_model("/props"))
        return props if isinstance(props, dict) else {}

    async def is_loaded(self) -> bool:
        if await self._is_router():
            return llama_router.state_of(await self.model_entry()) == "loaded"
        return "is_sleeping" not in self._own_props or not (await self._props()).get("is_sleeping")

    async def load(self) -> None:
        if await self.is_loaded():
            return
        started = time.monotonic()
        if await self._is_router() and not llama_router.is_running(await self.model_entry()):
            await self._start_child()
        await self.ask("/tokenize", {"model": self.model, "content": "?"}, _LONGEST_LOAD_S)  # this wakes it
        self.load_ms = (time.monotonic() - started) * 1000

    async def _start_child(self) -> None:
        if llama_router.state_of(await self.model_entry()) != "loading":
            await self.ask("/models/load", {"model": self.model}, _LONGEST_LOAD_S)
        deadline = time.monotonic() + _LONGEST_LOAD_S
        while llama_router.state_of(entry := await self.model_entry()) == "loading" and time.monotonic() < deadline:
            await asyncio.sleep(_LOAD_POLL_S)
        if not llama_router.is_running(entry):
            raise Failure(pb.ERROR_KIND_SETUP, f"llama-server did not load {self.model}; its log says why")

    async def holder_pids(self) -> list[int] | None:
        if not await self._is_router():
            return None
        child = llama_router.child_of(await self.server_process(), await self.model_entry())
        return child.pids if child else None

    async def neighbours(self) -> list[str]:
        if not await self._is_router() or await self.is_loaded():
            return []
        entries = await self._model_entries()
        return [name for name, entry in entries.items() if name != self.model and llama_router.is_running(entry)]

    async def begin(self, tier_tokens: int) -> int | None:
        await self.load()
        window = _slot_window(await self._props())
        return int(window) if window else None

    async def count(self, messages: Sequence[Message]) -> int | None:
        return await self._count({"messages": messages})

    async def count_with_tools(self, messages: Sequence[Any], tools: Sequence[Any]) -> int | None:
        return await self._count({"messages": messages, "tools": tools})

    async def _count(self, request: dict[str, Any]) -> int:
        templated = await self.ask("/apply-template", {"model": self.model} | request | thinking_fields(self.think))
        prompt = text_at(templated, "prompt")
        tokenized = await self.ask("/tokenize", {"model": self.model, "content": prompt, "add_special": True})
        tokens = dig(tokenized, "tokens")
        if prompt is None or not isinstance(tokens, list):
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"{self.target.url} did not tokenize a prompt")
        return len(tokens)

    async def set_thinking(self, on: bool) -> None:
        """Send the switch only to a template that acts on it."""
        self.think = Think.AUTO
        try:
            with_thinking = await self._tiny_prompt(Think.ON)
            without_thinking = await self._tiny_prompt(Think.OFF)
        except Failure as failure:
            if failure.kind != pb.ERROR_KIND_BACKEND:
                raise
            return  # the template raised an error at one of the values
        if with_thinking and without_thinking and with_thinking != without_thinking:
            await super().set_thinking(on)

    async def template_opens_reasoning(self) -> bool | None:
        prompt = await self._tiny_prompt(self.think)
        return ends_in_open_thought(prompt) if prompt else None

    async def _tiny_prompt(self, think: Think) -> str | None:
        """Return what the template makes of one short message, or None if the server does not say."""
        body = {"model": self.model, "messages": [Message(role="user", content="?")]} | thinking_fields(think)
        return text_at(await self.ask_if_offered("/apply-template", body), "prompt")

    async def is_busy(self) -> bool:
        try:
            slots = await self._slots() if await self.is_loaded() else []  # asking would wake it
        except Failure as failure:
            if failure.kind == pb.ERROR_KIND_TIMEOUT:  # it answers only between batches
                return True
            if failure.kind in _CHILD_IS_GONE and await self._is_router():  # for another user's model
                return True
            raise
        return any(dig(slot, "is_processing") for slot in slots)

    async def activity(self) -> Activity:
        """Mark the use by the id of each slot's last task."""
        if not await self.is_loaded():
            return Activity(obstacle="the model is not loaded")
        process = await self.server_process()
        if process and await self._is_router():
            process = llama_router.child_of(process, await self.model_entry())
        if process and _sleeps(process):
            return Activity(obstacle="llama-server unloads its model when idle, and a check would prevent that")
        slots = await self._slots()
        if not slots:
            return Activity(obstacle="llama-server does not show whether it is in use; start it with --slots")
        return Activity(mark=repr([dig(slot, "id_task") for slot in slots]))

    async def _slots(self) -> list[Any]:
        return list_at(await self.ask_if_offered(await self._path_for_model("/slots")))


def _slot_window(props: Any) -> float | None:
    """Return one slot's window. The server divides --ctx-size between its slots and caps it at the trained length."""
    return number_at(props, "default_generation_settings", "n_ctx")


def _sleeps(process: LocalProcess) -> bool:
    return process.flag("--sleep-idle-seconds") not in (None, "-1")
