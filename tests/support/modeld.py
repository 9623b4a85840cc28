"""Servers that speak modeld's gRPC: one replays a recording, the other keeps modeld's rules on a script."""

import asyncio
import json
import re
import socket
import threading
from pathlib import Path

from grpclib.const import Cardinality, Handler, Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError
from grpclib.server import Server

from tests.support.explanations import explanation
from tests.support.scripted import shared_length

RECORDINGS = Path(__file__).parent.parent / "recordings" / "modeld"
METHODS = [
    "Health",
    "Status",
    "ListModels",
    "Describe",
    "OpenSession",
    "EnsurePrefix",
    "PrefillSuffix",
    "Decode",
    "ExplainContext",
    "CloseSession",
    "UnloadModel",
]


def recording(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text())


class Json(CodecBase):
    __content_subtype__ = "contenoxtransportjson"

    def encode(self, message, message_type):
        return json.dumps(message).encode()

    def decode(self, data, message_type):
        return json.loads(data)


class ModeldServer:
    def __init__(self):
        self.calls = []
        self.connection = None  # of the latest call
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._server = asyncio.run_coroutine_threadsafe(self._start(listener), self._loop).result()

    async def _start(self, listener):
        server = Server([self], codec=Json())
        await server.start(sock=listener)
        return server

    def die(self):
        async def close():
            self._server.close()

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()

    def __mapping__(self):
        def handler(method):
            async def handle(stream):
                request = await stream.recv_message()
                self.calls.append((method, request))
                self.connection = stream.peer._transport
                for message in self.answer(method, request, stream.metadata):
                    await stream.send_message(message)
                    await asyncio.sleep(0.001)

            return Handler(handle, Cardinality.UNARY_STREAM, dict, dict)

        return {f"/contenox.transport.v1.Compute/{method}": handler(method) for method in METHODS}


class Replay(ModeldServer):
    """Answers each call with the next recorded one of that method; the last is repeated."""

    def __init__(self, entries):
        self.entries = [*entries, recording("discover")[0]]
        super().__init__()

    def answer(self, method, request, metadata):
        matching = [entry for entry in self.entries if entry.get("method") == method]
        if len(matching) > 1:
            self.entries.remove(matching[0])
        if error := matching[0].get("error"):
            raise GRPCError(Status[error["status"]], error["message"])
        return matching[0].get("stream") or [matching[0].get("response") or {}]


class ScriptedModeld(ModeldServer):
    def __init__(self, window=4096, engine="llama", device="system", layers_up_to=1 << 30, tokens_per_message=1):
        self.window = window
        self.engine = engine
        self.device = device
        self.layers_up_to = layers_up_to  # a larger window moves layers to the CPU
        self.tokens_per_message = tokens_per_message
        self.active = None
        self.held_by_another = False
        self._holder = None  # the connection that opened the session
        self.busy = False
        self.prefix = []
        self.resident = 0
        super().__init__()

    @property
    def held(self):
        """Whether the slot is held. Like modeld, this frees a session when its connection closes."""
        return self.held_by_another or (self._holder is not None and not self._holder.is_closing())

    def answer(self, method, request, metadata):
        fenced = metadata.get("x-contenox-owner-instance") == "one"
        if method != "Health" and not (fenced and request.get("owner_instance_id") == "one"):
            raise GRPCError(Status.FAILED_PRECONDITION, "stale_fence: stale owner fence token")
        answer = getattr(self, method)(request)
        return answer if isinstance(answer, list) else [answer or {}]

    def tokenize(self, text):
        return ["<", ">", *re.findall(r"[A-Za-z]{1,4}|\s+|.", text, re.S)]

    def Health(self, request):
        return {"instance_id": "one", "ready": True, "backend": self.engine}

    def Status(self, request):
        if self.busy:
            state = "Busy"
        elif self.active:
            state = "Ready"
        else:
            state = "Empty"
        return {"state": state, "active": self.active}

    def ListModels(self, request):
        digest = "ab" * 32 if self.engine == "llama" else ""
        return {"models": [{"name": "scripted", "type": self.engine, "digest": digest}]}

    def Describe(self, request):
        asked = request["config"].get("NumCtx") or self.window
        info = {"model_max_context": 8192, "planner_effective_context": 8192, "device_kind": self.device}
        info |= {"effective_context": min(asked, self.window), "hot_context_tokens": min(asked, self.window)}
        info |= {"weights_bytes": 10**8, "kv_bytes_per_token": 1000, "usable_bytes": 10**9}
        if self.device == "gpu" and self.engine == "llama":
            info["resolved_gpu_layers"] = 31 if asked <= self.layers_up_to else 24
        return info

    def OpenSession(self, request):
        identity = {key: request[key] for key in ("model_name", "type", "config")}
        if self.held:
            raise GRPCError(Status.FAILED_PRECONDITION, "model_busy: the slot is busy")
        if self.active not in (None, identity):
            raise GRPCError(Status.FAILED_PRECONDITION, "model_switch_required: the slot must be switched")
        self.active = identity
        self._holder = self.connection
        return {"handle": "one/1/1"}

    def CloseSession(self, request):
        self._holder = None

    def UnloadModel(self, request):
        if self.held:
            raise GRPCError(Status.FAILED_PRECONDITION, "model_busy: the slot is busy")
        self.active = None
        self.prefix = []

    def _within_window(self, tokens):
        if tokens > (self.active["config"]["NumCtx"] or self.window):
            raise GRPCError(Status.RESOURCE_EXHAUSTED, f"context_overflow: additional_tokens={tokens}")
        self.resident = tokens

    def EnsurePrefix(self, request):
        tokens = self.tokenize(request["prefix"]["Text"])
        self._within_window(len(tokens))
        reused = shared_length(self.prefix, tokens)
        self.prefix = tokens
        counts = {"ReusedTokens": reused, "PrefilledTokens": len(tokens) - reused, "DroppedTokens": 9}
        return counts | {"PrefixTokens": len(tokens), "ResidentTokens": len(tokens)}

    def PrefillSuffix(self, request):
        self.question = request["suffix"]["Text"]
        self.enable_thinking = request["suffix"].get("EnableThinking")
        suffix = len(self.tokenize(self.question))
        self._within_window(len(self.prefix) + suffix)
        return {"SuffixTokens": suffix, "PrefixTokens": len(self.prefix), "ResidentTokens": self.resident}

    def Decode(self, request):
        tokens = request["config"]["MaxTokens"] if "Explain every" in self.question else 1
        self.resident += tokens
        said = self.tokenize(explanation(self.question, tokens))[2:][:tokens]
        step = self.tokens_per_message
        return [{"text": "".join(said[start : start + step])} for start in range(0, tokens, step)]

    def ExplainContext(self, request):
        deferred = 0 if self.engine == "llama" else self.resident
        return {"ResidentTokens": self.resident, "deferred_prefill_tokens": deferred}
