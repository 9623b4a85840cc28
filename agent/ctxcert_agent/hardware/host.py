"""The machine that the readers look at. Tests give them a recorded one."""

import functools
import platform
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


def read(path: Path) -> str | None:
    """Return a kernel attribute, or None if it is missing, forbidden or empty."""
    try:
        return path.read_text(errors="replace").strip("\0 \t\n") or None
    except OSError:
        return None


def read_int(path: Path, base: int = 10) -> int | None:
    """Return a kernel attribute as a number, or None if it is not one."""
    try:
        return int(read(path) or "", base)
    except ValueError:
        return None


def run_tool(*command: str) -> str | None:
    """Return a tool's output, or None if it is missing, fails or hangs."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=15
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.returncode == 0 else None


@dataclass(frozen=True)
class HostView:
    """What the readers can see of a machine: its files, its kernel and its tools."""

    root: Path = Path("/")
    system: str = field(default_factory=platform.system)
    release: str = field(default_factory=platform.release)
    run: Callable[..., str | None] = run_tool


@functools.cache
def run_once(host: HostView, *command: str) -> str | None:
    """Return a tool's output, running it only the first time. For slow tools whose answer holds until a reboot."""
    return host.run(*command)
