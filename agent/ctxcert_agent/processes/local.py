"""A local process: what it was started with, and its files as it sees them."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from ctxcert_agent.processes import mounts

T = TypeVar("T")

_PASSES_ON = re.compile(r"router|proxy|gateway|balanc|_lb$")  # as vllm-router does, whose workers may be anywhere
_START_TIME_SLACK_S = 2  # the kernel's start times are coarse


@dataclass(frozen=True)
class LocalProcess:
    """A server process on this host."""

    pids: list[int]  # the listener, then its descendants, which may hold the model
    instance: str  # differs after a restart
    argv: list[str]
    environment: dict[str, str] | None  # None when we may not read it
    cwd: Path | None
    started_at: float = math.inf  # seconds since the epoch
    is_forwarded: bool = False  # the address that led to it is a forwarder's

    @property
    def pid(self) -> int:
        return self.pids[0]

    def flag(self, *names: str, env: str | None = None) -> str | None:
        """Return an option's value from its last mention on the command line, or else from the variable `env`.

        For an option that takes no value, only test that the answer is not None: it is the next word, or empty.
        """
        value = self.variable(env) if env else None
        for word, next_word in itertools.pairwise([*self.argv, ""]):
            name, equals, attached = word.partition("=")
            if name.replace("_", "-") in names:
                value = attached if equals else next_word
        return value

    def variable(self, name: str) -> str | None:
        """Return an environment variable's value, or None if it is not set or cannot be read."""
        return (self.environment or {}).get(name)

    def runs(self, program: str) -> bool:
        """Return whether the process is that program, or a Python that runs it as a script or module."""
        names = [Path(word).name for word in self.argv[:3]]  # enough for `python -m module`
        if not names:
            return False
        if not names[0].lower().startswith("python"):
            names = names[:1]
        return any(name.startswith(program) and not _PASSES_ON.search(name.removeprefix(program)) for name in names)

    def has_ended(self) -> bool:
        """Return whether the process is gone, or going: it loses its command line before its files."""
        try:
            return not psutil.Process(self.pid).cmdline()
        except psutil.AccessDenied:
            return False
        except psutil.Error:
            return True

    def parent(self) -> "LocalProcess | None":
        with contextlib.suppress(psutil.Error):
            return read_process(psutil.Process(self.pid).ppid())
        return None

    def descendants(self) -> list["LocalProcess"]:
        return [process for pid in self.pids[1:] if (process := read_process(pid))]

    def predates(self, path: Path) -> bool:
        """Return whether the process started before the last change of the file, or of the link to it."""
        changed_at = max(path.stat().st_ctime, path.lstat().st_ctime)
        return changed_at > self.started_at + _START_TIME_SLACK_S

    def own_program(self) -> Path | None:
        """Return the executable, if we may run it: it is our own user's, in no container, and not replaced."""
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(self.pid)
            path = Path(process.exe())
            is_replaced = not path.samefile(f"/proc/{self.pid}/exe") if psutil.LINUX else self.predates(path)
            if process.uids().effective == os.geteuid() and self.file(str(path)) == path and not is_replaced:
                return path
        return None

    def file(self, name: str) -> Path | None:
        """Return a path to what the process means by this name, or None if that is missing or cannot be reached."""
        path = Path(name)
        if not path.is_absolute():
            if self.cwd is None:
                return None
            path = self.cwd / path
        with contextlib.suppress(OSError, ValueError):
            return mounts.path_to(self.pid, path)
        return None

    def name_of(self, path: Path) -> str:
        """Return the process's own name for a path that `file` gave."""
        return "/" + str(path).removeprefix(str(mounts.root_of(self.pid)) + "/").lstrip("/")

    def sees(self, path: Path) -> bool:
        """Return whether a path under one that `file` gave leads the process to the same file as it leads us."""
        theirs = self.file(self.name_of(path))
        return theirs is not None and theirs.samefile(path)

    def held_files(self) -> set[str]:
        """Return the names of the files that it and its descendants have open or mapped, as far as we may look."""
        names: set[str] = set()
        for pid in self.pids:
            names |= _mapped_files(pid) | _open_files(pid)
        return names


def _mapped_files(pid: int) -> set[str]:
    """Return the names in a process's map. psutil would also count each one's pages, which is slow for a model."""
    try:
        rows = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines()
    except OSError:
        return set()
    return {row[row.index("/") :] for row in rows if "/" in row}


def _open_files(pid: int) -> set[str]:
    """Return what a process's descriptors point to. Only on Linux are devices among them."""
    names = set()
    with contextlib.suppress(OSError, psutil.Error):
        if not psutil.LINUX:
            return {file.path for file in psutil.Process(pid).open_files()}
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # it was closed meanwhile
                names.add(str(descriptor.readlink()))
    return names


class ProcessTree:
    """The children of every process. Finding one process's children takes a look at all, so a search shares one."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                self._children.setdefault(psutil.Process(pid).ppid(), []).append(pid)

    def family_of(self, pid: int) -> list[int]:
        """Return a process and then its descendants."""
        family = [pid]
        for member in family:
            family += [child for child in self._children.get(member, []) if child not in family]
        return family


def read_process(pid: int, tree: ProcessTree | None = None) -> LocalProcess | None:
    """Return what can be read of a process, or None if it is gone or hidden."""
    try:
        process = psutil.Process(pid)
        cwd = _if_allowed(process.cwd)
        return LocalProcess(
            pids=tree.family_of(pid) if tree else [pid, *(child.pid for child in process.children(recursive=True))],
            # Counted from boot, since the start time itself moves when the clock is set.
            instance=f"{pid}@{process.create_time() - psutil.boot_time():.1f}",
            argv=process.cmdline(),
            environment=_if_allowed(process.environ),
            cwd=Path(cwd) if cwd else None,
            started_at=process.create_time(),
        )
    except psutil.Error:
        return None


def _if_allowed(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except psutil.Error:
        return None
