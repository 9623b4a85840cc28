"""llama.cpp's server."""

from collections.abc import Sequence
from typing import Any

from ctxcert.facts import Facts, digest, known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.cell_pb2 import Capacity
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND, FACT_SOURCE_PROCESS
from ctxcert_agent.backends.base import Description
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.backends.settings import kv_precision, settings_of
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.wire.loose_json import dig, list_at, number_at, text_at
from ctxcert_agent.wire.reply import Message


class LlamaServer(OpenAI):
    name = "llama-server"
    usual_port = 8080
    counts_for_free = True
    load_limit_ms = 60_000  # it opens its model before it serves

    async def recognise(self) -> bool:
        return dig(await self.ask_if_offered("/props"), "default_generation_settings") is not None

    async def describe(self) -> Description:
        entry = await self.model_entry()
        props = await self.ask("/props")
        build = text_at(props, "build_info")
        template = text_at(props, "chat_template")
        slots = await self._slots()
        facts = known(
            FACT_SOURCE_BACKEND,
            model_name=self.model,
            backend_version=None if build == "b0-unknown" else build,
            window_tokens=_window(props),
            slots=number_at(props, "total_slots"),
            trained_tokens=number_at(entry, "meta", "n_ctx_train"),
            quantization=text_at(props, "model_ftype"),
            template_digest=template and digest(template),
            speculative={True: "on", False: "off"}.get(dig(slots, 0, "speculative")),
        )
        description = Description(facts, Capacity(weights_bytes=number_at(entry, "meta", "size")))
        process, model_path = self.listener("llama-server"), text_at(props, "model_path")
        # A tunnel or proxy listens here too, but it was not started with a model.
        if process and model_path and _opens_a_model(process):
            description.process = process
            description.weights = process.file(model_path)
            facts |= _process_facts(process)
            layers = process.flag("-ngl", "--gpu-layers", "--n-gpu-layers", env="LLAMA_ARG_N_GPU_LAYERS") or ""
            description.gpu_layer_limit = int(layers) if layers.isdecimal() else None
            description.keeps_part_on_cpu = _keeps_part_on_cpu(process)
        return description

    async def begin(self, tier_tokens: int) -> int | None:
        window = _window(await self.ask("/props"))
        return int(window) if window else None

    async def count(self, messages: Sequence[Message]) -> int | None:
        prompt = text_at(await self.ask("/apply-template", {"messages": messages}), "prompt")
        tokens = dig(await self.ask("/tokenize", {"content": prompt, "add_special": True}), "tokens")
        if prompt is None or not isinstance(tokens, list):
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"{self.target.url} did not tokenize a prompt")
        return len(tokens)

    async def is_busy(self) -> bool:
        try:
            return any(dig(slot, "is_processing") for slot in await self._slots())
        except Failure as failure:
            if failure.kind == pb.ERROR_KIND_TIMEOUT:  # it answers between batches
                return True
            raise

    async def _slots(self) -> list[Any]:
        return list_at(await self.ask_if_offered("/slots"))


def _window(props: Any) -> float | None:
    """Of one slot. The server divides --ctx-size between its slots and caps it at the trained length."""
    return number_at(props, "default_generation_settings", "n_ctx")


def _opens_a_model(process: LocalProcess) -> bool:
    if process.flag("--rpc", env="LLAMA_ARG_RPC"):
        return False  # the devices are other hosts'
    return process.runs("llama-server") or (process.flag("--model") or "").endswith(".gguf")


def _keeps_part_on_cpu(process: LocalProcess) -> bool:
    return (
        process.flag("-cmoe", "--cpu-moe", "-nkvo", "--no-kv-offload") is not None
        or any(process.flag(env=f"LLAMA_ARG_{name}") in ("1", "true", "on") for name in ("CPU_MOE", "NO_KV_OFFLOAD"))
        or process.flag(env="LLAMA_ARG_KV_OFFLOAD") in ("0", "false", "off")
        or process.flag("-ncmoe", "--n-cpu-moe", env="LLAMA_ARG_N_CPU_MOE") not in (None, "0")
        or "=CPU" in (process.flag("-ot", "--override-tensor", env="LLAMA_ARG_OVERRIDE_TENSOR") or "")
    )


def _process_facts(process: LocalProcess) -> Facts:
    # The default holds only if the variables that could override it are readable.
    default = "f16" if process.environment is not None else None
    keys = process.flag("-ctk", "--cache-type-k", env="LLAMA_ARG_CACHE_TYPE_K") or default
    values = process.flag("-ctv", "--cache-type-v", env="LLAMA_ARG_CACHE_TYPE_V") or default
    return known(
        FACT_SOURCE_PROCESS,
        kv_precision=kv_precision(keys, values),
        backend_settings=settings_of(process, "LLAMA_ARG_", "GGML_"),
    )
