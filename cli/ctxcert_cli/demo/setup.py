"""Starting the demo's engine, and describing it as a target."""

import asyncio
import contextlib
import importlib.metadata
import importlib.util
import os
import sys
import tempfile
import time
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

import psutil

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_agent.target import Target
from ctxcert_cli.demo import model

DEMO_POLICY = Path(__file__).with_name("policy.toml")
_TRAINED_TOKENS = 8192
_MOST_THREADS = 4
_START_LIMIT_S = 120


@contextlib.asynccontextmanager
async def demo_target(target: Target, profile: Profile, say: Callable[[str], None]) -> AsyncIterator[Target]:
    if missing := [name for name in ("xllamacpp", "gguf", "huggingface_hub") if not importlib.util.find_spec(name)]:
        raise ConfigError(f'--demo needs {", ".join(missing)}; in a checkout, run pip install ".[demo]"')
    if target.contenox is None:
        say("This run does not go through contenox (not on PATH, or --raw), so its record can only be provisional.")
    if not model.model_path().exists():
        say(f"Downloading {model.REPOSITORY} (270 MB) and converting it to {model.model_path()}.")
        # A process, because a download on a thread could not be interrupted.
        async with _child("ctxcert_cli.demo.model", limit_s=None):
            pass
    threads = _threads()
    started = time.monotonic()
    async with _child(
        "ctxcert_cli.demo.engine",
        *("--model", str(model.model_path()), "--alias", model.NAME),
        *("--ctx-size", str(min(profile.tiers[-1], _TRAINED_TOKENS)), "--threads", str(threads)),
    ) as url:
        version = f"xllamacpp {importlib.metadata.version('xllamacpp')}"  # the engine does not know its own
        yield replace(
            target,
            url=url,
            backend="llama-server",
            load_ms=(time.monotonic() - started) * 1000,
            facts={"backend_version": version} | target.facts,
        )


def _threads() -> int:
    """llama.cpp's threads wait for each other by spinning, so only cores that are idle now are taken."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    busy = sum(psutil.cpu_percent(interval=0.2, percpu=True)) / 100
    return max(1, min(_MOST_THREADS, cores, round((os.cpu_count() or 1) - busy)))


@contextlib.asynccontextmanager
async def _child(module: str, *arguments: str, limit_s: float | None = _START_LIMIT_S) -> AsyncIterator[str]:
    """Run one of the demo's modules, and give the first line that it prints."""
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module, *arguments),
            stdin=PIPE,
            stdout=PIPE,
            stderr=log,
            start_new_session=True,  # Ctrl-C is ours to handle; an engine that died of it would fail a turn
        )
        assert process.stdout
        try:
            try:
                line = await asyncio.wait_for(process.stdout.readline(), limit_s)
            except TimeoutError:
                raise CannotMeasure(f"the demo's engine did not start within {limit_s} s") from None
            if not line:
                log.seek(0)
                raise CannotMeasure(_explain(log.read().decode(errors="replace")))
            yield line.decode().strip()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()


def _explain(log: str) -> str:
    last = log.strip().rpartition("\n")[2]
    if "libgomp" in last:
        return f"the demo's engine needs OpenMP's library (Debian's package libgomp1): {last}"
    if model.model_path().exists():
        return f"the demo's engine did not start: {last}; if {model.model_path()} is damaged, delete it"
    return last or "the demo model could not be prepared"
