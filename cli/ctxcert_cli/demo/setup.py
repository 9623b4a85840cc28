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
_MAX_THREADS = 4
_START_LIMIT_S = 120
_NEEDED_MODULES = ("xllamacpp", "gguf", "huggingface_hub")


@contextlib.asynccontextmanager
async def demo_target(target: Target, profile: Profile, say: Callable[[str], None]) -> AsyncIterator[Target]:
    """Start the demo's engine, downloading the model first if need be, and yield the target that points to it."""
    missing = [name for name in _NEEDED_MODULES if not importlib.util.find_spec(name)]
    if missing:
        raise ConfigError(f"--demo needs {', '.join(missing)}", 'in a checkout, run pip install ".[demo]"')
    if target.contenox is None:
        say("This run does not go through contenox (not on PATH, or --raw), so its record can only be provisional.")
    if not model.model_path().exists():
        say(f"Downloading {model.REPOSITORY} (270 MB) and converting it to {model.model_path()}.")
        # A process, because a download on a thread could not be interrupted.
        async with _child("ctxcert_cli.demo.model", [], limit_s=None):
            pass
    flags = _engine_flags(profile)
    started = time.monotonic()
    async with _child("ctxcert_cli.demo.engine", flags, limit_s=_START_LIMIT_S) as url:
        version = f"xllamacpp {importlib.metadata.version('xllamacpp')}"  # the engine does not know its own
        yield replace(
            target,
            url=url,
            backend="llama-server",
            load_ms=(time.monotonic() - started) * 1000,
            facts={"backend_version": version} | target.facts,
        )


def _engine_flags(profile: Profile) -> list[str]:
    values = {
        "--model": str(model.model_path()),
        "--alias": model.NAME,
        "--ctx-size": str(min(profile.tiers[-1], _TRAINED_TOKENS)),
        "--threads": str(_thread_count()),
    }
    flags = []
    for flag, value in values.items():
        flags += [flag, value]
    return flags


def _thread_count() -> int:
    """Return how many cores are idle now, within limits. llama.cpp's threads spin, so sharing a core is very slow."""
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    busy = sum(psutil.cpu_percent(interval=0.2, percpu=True)) / 100
    idle = round(cores - busy)
    return max(1, min(_MAX_THREADS, allowed, idle))


@contextlib.asynccontextmanager
async def _child(module: str, flags: list[str], *, limit_s: float | None) -> AsyncIterator[str]:
    """Run one of the demo's modules, and yield the first line that it prints. Stop it on exit."""
    command = [sys.executable, "-P", "-m", module, *flags]
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=log,
            start_new_session=True,  # keeps Ctrl-C from the engine, whose death would count as a failed turn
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
    """Return why a child ended before it printed anything, from the last line of its log."""
    last = log.strip().split("\n")[-1]
    if "libgomp" in last:  # the dynamic loader's message, for which there is no code
        return f"the demo's engine needs OpenMP's library (Debian's package libgomp1): {last}"
    if model.model_path().exists():
        return f"the demo's engine did not start: {last}; if {model.model_path()} is damaged, delete it"
    return last or "the demo model could not be prepared"
