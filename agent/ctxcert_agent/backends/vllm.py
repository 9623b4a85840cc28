"""vLLM's OpenAI-compatible server."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from ctxcert.facts import Facts, known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND, FACT_SOURCE_PROCESS
from ctxcert_agent.backends.base import Description
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.backends.settings import settings_of
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.wire.loose_json import list_at, number_at, text_at
from ctxcert_agent.wire.reply import Message


class Vllm(OpenAI):
    name = "vllm"
    usual_port = 8000
    counts_for_free = True
    load_limit_ms = 120_000  # it opens its model before it serves, but the first turn may compile kernels

    async def recognise(self) -> bool:
        entries = list_at(await self.ask_if_offered("/v1/models"), "data")
        return any(text_at(entry, "owned_by") == "vllm" for entry in entries)

    async def describe(self) -> Description:
        entry = await self.model_entry()
        cache_type = re.search(r'^vllm:cache_config_info\{.*?\bcache_dtype="(\w+)"', await self._metrics(), re.M)
        facts = known(
            FACT_SOURCE_BACKEND,
            model_name=self.model,
            backend_version=text_at(await self.ask_if_offered("/version"), "version"),
            window_tokens=number_at(entry, "max_model_len"),
            kv_precision=cache_type[1] if cache_type else None,
        )
        description = Description(facts)
        process = self.listener("vllm")
        if process and process.runs("vllm"):
            description.process = process
            # An adapter's entry names its parent, and its own folder is not the model.
            description.weights = None if text_at(entry, "parent") else _weights(process, text_at(entry, "root"))
            description.keeps_part_on_cpu = process.flag("--cpu-offload-gb") not in (None, "0", "0.0")
            description.facts = _process_facts(process) | facts
        return description

    async def count(self, messages: Sequence[Message]) -> int | None:
        count = number_at(await self.ask("/tokenize", {"model": self.model, "messages": messages}), "count")
        if not count:
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"{self.target.url} did not tokenize a prompt")
        return int(count)

    async def is_busy(self) -> bool:
        gauges = re.findall(r"^vllm:num_requests_(?:running|waiting)\{.*\} ([\d.]+)$", await self._metrics(), re.M)
        return any(float(value) for value in gauges)

    async def _metrics(self) -> str:
        status, text = await self.fetch("/metrics")
        return text if status == 200 else ""


def _process_facts(process: LocalProcess) -> Facts:
    readable = process.flag("--config") is None  # else the defaults may not hold
    slots = process.flag("--max-num-seqs") or ""
    speculative = any(word.replace("_", "-").startswith("--speculative") for word in process.argv)
    return known(
        FACT_SOURCE_PROCESS,
        kv_precision=process.flag("--kv-cache-dtype") or ("auto" if readable else None),
        slots=int(slots) if slots.isdecimal() else None,
        speculative="on" if speculative else "off" if readable else None,
        backend_settings=settings_of(process, "VLLM_"),
    )


def _weights(process: LocalProcess, root: str | None) -> Path | None:
    """`root` is a folder, or the name of a repository in the process's Hugging Face cache."""
    if not root:
        return None
    if (folder := process.file(root)) or process.environment is None:
        return folder
    env = process.environment
    home = env.get("HF_HOME") or f"{env.get('HOME')}/.cache/huggingface"
    hub = process.flag("--download-dir") or env.get("HF_HUB_CACHE") or f"{home}/hub"
    repository = Path(hub) / f"models--{root.replace('/', '--')}"
    revision = process.flag("--revision") or "main"
    with contextlib.suppress(OSError):
        revision = (repository / "refs" / revision).read_text().strip()
    return process.file(str(repository / "snapshots" / revision))
