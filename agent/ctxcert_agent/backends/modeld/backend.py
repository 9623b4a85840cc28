"""modeld as a backend. It serves one session at a time, and a session that someone holds is left alone."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.base import Backend, Description, Route
from ctxcert_agent.backends.modeld import facts, manifest
from ctxcert_agent.backends.modeld.calls import Call, SessionReply, outputs_of, read_turns
from ctxcert_agent.backends.modeld.lease import usual_lease
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.local import find_listener
from ctxcert_agent.target import Target
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.loose_json import dig, list_at, number_at, text_at
from ctxcert_agent.wire.reply import Message, OnOutput, Reply
from ctxcert_agent.wire.tap import Decoder

_WORKING = ("Busy", "Loading", "Switching", "Unloading")
_SMALL_WINDOW = 257  # that nobody else asks for, and that leaves room for every layer


class Modeld(Backend):
    name = "modeld"
    has_one_slot = True

    def __init__(self, target: Target) -> None:
        from ctxcert_agent.backends.modeld.client import Client  # so that other backends do not pay for grpclib

        super().__init__(target)
        self._client = Client(target.url)
        self._handle: str | None = None
        self._window = self._asked_window = 0  # 0 leaves it to modeld
        self._all_layers: float | None = None

    @classmethod
    def usual_url(cls) -> str | None:
        return usual_lease().as_uri()

    @classmethod
    def takes(cls, url: str) -> bool:
        return url.startswith(("http://", "file://"))

    @property
    def endpoint(self) -> Endpoint:
        return self._client.address.endpoint

    async def recognise(self) -> bool:
        return bool(await self._client.health())

    async def models(self) -> list[str]:
        return list(await self._entries())

    async def describe(self) -> Description:
        entries = await self._entries()
        description = facts.description_of(entries[self.choose_model(list(entries))], info := await self._describe(0))
        description.instance = dig(await self._client.health(), "instance_id")
        description.loaded = await self.is_loaded()
        process = find_listener(self.endpoint.host, self.endpoint.port, "modeld")
        if process and process.runs("modeld"):
            await facts.add_process(description, process, await self._engine(), info, self.model)
        return description

    def new_decoder(self) -> Decoder:
        from ctxcert_agent.backends.modeld.wire import ModeldDecoder

        return ModeldDecoder()

    def route(self, tap_address: str) -> Route:
        # Without the second, contenox saves the cache at exit into a folder that modeld never empties.
        env = {"CONTENOX_LLAMA_CTX": str(self._asked_window), "CONTENOX_WARM_SNAPSHOT_DISABLE": "1"}
        return Route("modeld", tap_address, env)

    async def begin(self, tier_tokens: int) -> int | None:
        if await self.has_user():
            raise Failure(pb.ERROR_KIND_BUSY, "modeld's one slot is held, perhaps by an open editor; try later")
        through_contenox = self.target.contenox is not None
        if through_contenox and await self._engine() != "llama":
            return facts.hot_window(await self._describe(0))  # contenox leaves OpenVINO's window to modeld
        reserve = RESERVE_TOKENS if through_contenox else 0
        self._asked_window = tier_tokens + reserve
        granted = facts.hot_window(await self._describe(self._asked_window)) or self._asked_window
        self._window = min(granted, self._asked_window) - reserve
        active = await self._active()
        ours = dig(active, "model_name") == self.model and dig(active, "config", "NumCtx") == self._window
        # contenox would replace it with a model that is pinned, and so never unloaded when idle.
        if active and not (ours and bool(dig(active, "config", "PromptFormat")) == through_contenox):
            await self._unload()
        return self._window

    async def load(self) -> None:
        if not await self.has_user():
            await self.count([Message(role="system", content="?"), Message(role="user", content="?")])

    async def raw_turn(self, messages: Sequence[Message], output_tokens: int, on_output: OnOutput) -> Reply:
        def on_message(at: float, message: Any) -> None:
            for output in outputs_of(at, message):
                on_output(output)

        prefix, suffix = manifest.split(messages)
        decode = {"MaxTokens": output_tokens, "Temperature": 0}
        try:
            calls = [] if self._handle else [await self._open()]
            for method, request in (
                ("EnsurePrefix", {"prefix": prefix}),
                ("PrefillSuffix", {"suffix": suffix}),
                ("Decode", {"config": decode}),
            ):
                if not (calls and calls[-1].error):
                    calls.append(await self._client.call(method, request | {"handle": self._handle}, on_message))
        except Failure as failure:
            return Reply(time.monotonic(), failure=failure)
        [reply] = read_turns(calls) or [
            Reply(time.monotonic(), failure=Failure(pb.ERROR_KIND_BUSY, "modeld was taken"))
        ]
        reply.request = ""
        return reply

    async def settle(self, reply: Reply) -> None:
        """A message may hold several tokens, so the session is asked how much it grew."""
        if not isinstance(reply, SessionReply) or not reply.figures.ending:
            return
        context = None
        with contextlib.suppress(Failure):  # a one-shot caller has closed the session by now
            context = await self._client.ask("ExplainContext", {"handle": reply.handle})
        grown = (number_at(context, "ResidentTokens") or 0) - reply.figures.prompt_tokens
        if reply.figures.completion_tokens < grown <= reply.output_cap:
            reply.count_output(grown)
        if await self._engine() != "llama" and (context is None or number_at(context, "deferred_prefill_tokens")):
            # OpenVINO puts the work off until Decode. Its counters then say what it could reuse, not what it did.
            for name in ("reused_tokens", "prefilled_tokens", "ensure_prefix_ms", "prefill_suffix_ms", "decode_ms"):
                reply.figures.ClearField(name)

    async def release(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            with contextlib.suppress(Failure):  # closing the connection frees it too
                await self._client.ask("CloseSession", {"handle": handle}, limit_s=1)
                if self.target.contenox:
                    await self._unload()  # contenox opens it with settings of its own
            self._client.close()

    async def close(self) -> None:
        await self.release()
        self._client.close()

    async def is_loaded(self) -> bool:
        return text_at(await self._active(), "model_name") == self.model

    async def is_busy(self) -> bool:
        return dig(await self._client.ask("Status", {}), "state") in _WORKING

    async def has_user(self) -> bool:
        """Status does not tell whether the handle is held. Asking for another window does, and changes nothing."""
        if await self.is_busy():
            return True
        active = await self._active()
        if not active or self._handle:
            return False
        request = {key: active.get(key) for key in ("model_name", "type", "path")}
        for _ in range(3):  # a handle of ours is freed a moment after its connection closes
            refusal = await self._client.call("OpenSession", request | {"config": {"NumCtx": _SMALL_WINDOW}})
            if not (refusal.error or "").startswith("model_busy"):
                self._client.close()  # which frees the session, should the slot have emptied just now
                return False
            await asyncio.sleep(0.1)
        return True

    async def observe(self) -> pb.Sample:
        active = await self._active()
        if dig(active, "model_name") != self.model:
            return pb.Sample()
        # Asked with the resident identity, Describe gives what was resolved when the model was opened.
        info = await self._client.ask("Describe", active, self.load_limit_ms / 1000)
        if self._all_layers is None and number_at(info, "resolved_gpu_layers"):
            self._all_layers = number_at(await self._describe(_SMALL_WINDOW), "resolved_gpu_layers")
        placement = facts.placement(await self._engine(), info, self._all_layers)
        return pb.Sample(window_tokens=facts.hot_window(info), placement=placement)

    async def _open(self) -> Call:
        request = await self._identity(self._window)
        was_loaded = await self.is_loaded()
        call = await self._client.call("OpenSession", request)
        if (call.error or "").startswith("model_switch_required"):
            await self._unload()
            call, was_loaded = await self._client.call("OpenSession", request), False
        self._handle = text_at(call.response, "handle")
        if self._handle and not was_loaded and not self.target.contenox:
            self.load_ms = call.ms
        return call

    async def _unload(self) -> None:
        """modeld refuses this while anyone holds the session."""
        await self._client.ask("UnloadModel", {}, self.load_limit_ms / 1000)

    async def _engine(self) -> str:
        return text_at(await self._client.health(), "backend") or "llama"

    async def _active(self) -> Any:
        return dig(await self._client.ask("Status", {}), "active")

    async def _entries(self) -> dict[str, Any]:
        engine = await self._engine()
        listed = list_at(await self._client.ask("ListModels", {}, self.load_limit_ms / 1000), "models")  # it hashes
        return {name: entry for entry in listed if (name := text_at(entry, "name")) and dig(entry, "type") == engine}

    async def _identity(self, window: int) -> dict[str, Any]:
        config = {"NumCtx": window, "PlannerEffectiveContext": window}
        return {"model_name": self.model, "type": await self._engine(), "config": config}

    async def _describe(self, window: int) -> Any:
        return await self._client.ask("Describe", await self._identity(window), self.load_limit_ms / 1000)
