"""What modeld's replies and its process say of a cell."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

from ctxcert.facts import known
from ctxcert.v1.cell_pb2 import Capacity
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND, FACT_SOURCE_PROCESS
from ctxcert.v1.sample_pb2 import Placement
from ctxcert_agent.backends.base import Description
from ctxcert_agent.backends.settings import settings_of
from ctxcert_agent.cache import file_digest, unless_unchanged
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.child import output_of
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.wire.loose_json import number_at, parse, text_at

_ON_ACCELERATOR = {"gpu": True, "igpu": True, "accel": True, "system": False, "cpu": False}
_digest_once = unless_unchanged(file_digest, lambda path: [path])


def hot_window(info: Any) -> int | None:
    """Never the planner's figure: input beyond the hot window is accepted, and part of it then ignored."""
    return int(number_at(info, "hot_context_tokens") or number_at(info, "effective_context") or 0) or None


def placement(engine: str, info: Any, all_layers: float | None) -> Placement | None:
    """Zeros are left out of modeld's replies, so no layer count on an accelerator means no layers."""
    on_accelerator = _ON_ACCELERATOR.get(text_at(info, "device_kind") or "")
    if on_accelerator is None:
        return None
    if not on_accelerator or engine != "llama":  # OpenVINO puts a model on one device, whole
        return Placement(accelerator_share=float(on_accelerator))
    layers = number_at(info, "resolved_gpu_layers") or 0
    return Placement(accelerator_share=min(1, layers / all_layers) if all_layers else 0)


def description_of(entry: Any, info: Any) -> Description:
    """From a model's entry in ListModels, and its Describe with an automatic window."""
    trained, sha256 = number_at(info, "model_max_context"), text_at(entry, "digest")
    facts = known(
        FACT_SOURCE_BACKEND,
        model_name=text_at(entry, "name"),
        model_digest=f"sha256:{sha256}" if sha256 else None,
        trained_tokens=trained,
        window_tokens=trained,  # the most that it opens; each run asks for its own
        slots=1,
        speculative="off",
    )
    overhead = number_at(info, "overhead_bytes") or 0
    figures = {name: number_at(info, name) for name in ("weights_bytes", "kv_bytes_per_token", "usable_bytes")}
    return Description(facts, Capacity(overhead_bytes=overhead, **figures))


async def add_process(description: Description, process: LocalProcess, engine: str, info: Any, model: str) -> None:
    env = process.environment
    description.process = process
    description.facts |= known(
        FACT_SOURCE_PROCESS,
        backend_version=await _version(process, engine, info),
        backend_settings=settings_of(process, "CONTENOX_LLAMA_", "CONTENOX_OPENVINO_", "CONTENOX_MODELD_", "GGML_"),
        # OpenVINO picks the precision by device.
        kv_precision=env.get("CONTENOX_LLAMA_KV_CACHE_TYPE") or "f16"
        if env is not None and engine == "llama"
        else None,
    )
    root = process.flag("--data-root", "-data-root") or (f"{env.get('HOME')}/.contenox" if env else None)
    models = process.flag("--models-dir", "-models-dir") or (root and f"{root}/models")
    folder = process.file(f"{models}/{model}") if models else None
    if folder and engine == "llama":
        description.weights = folder / "model.gguf"
        if process.file(str(folder / "contenox-llama.json")):
            description.notes.append("The model's contenox-llama.json is not applied; modeld's defaults are measured.")
    elif folder:
        description.weights = folder


async def _version(process: LocalProcess, engine: str, info: Any) -> str | None:
    """The wire has no version. The program is asked only if it is our own user's, since that means running it."""
    program = process.own_program()
    if program is None:
        return await asyncio.to_thread(_program_digest, process.pids[0])
    with contextlib.suppress(Failure):
        version = text_at(parse(await output_of([program, "version", "--json"], Path("/"), {})), "version")
        runtime = " ".join(filter(None, (text_at(info, "runtime_name") or engine, text_at(info, "runtime_digest"))))
        return f"{version} ({runtime})" if version else None
    return None


def _program_digest(pid: int) -> str | None:
    """Unlike a version that the operator declares, this changes with an upgrade."""
    with contextlib.suppress(OSError):
        return "sha256:" + _digest_once(Path(f"/proc/{pid}/exe"))
    return None
