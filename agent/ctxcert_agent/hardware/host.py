"""The machine that the readers look at. Tests give them a recorded one."""

import functools
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


def read(path: Path) -> str | None:
    """A kernel attribute; None when it is missing, forbidden or empty."""
    try:
        return path.read_text(errors="replace").strip("\0 \t\n") or None
    except OSError:
        return None


def read_int(path: Path, base: int = 10) -> int | None:
    try:
        return int(read(path) or "", base)
    except ValueError:
        return None


def run_tool(*command: str) -> str | None:
    """A tool's output; None when it is missing, fails or hangs."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=15
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")
    system: str = field(default_factory=platform.system)
    release: str = field(default_factory=platform.release)
    run: Callable[..., str | None] = run_tool


@functools.cache
def run_once(host: Host, *command: str) -> str | None:
    """For slow tools whose answer holds until the next boot."""
    return host.run(*command)
