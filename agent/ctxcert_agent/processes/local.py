"""The local process behind a backend's address: what it was started with, and which files it holds."""

import contextlib
import ipaddress
import math
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

T = TypeVar("T")

_START_TIME_SLACK_S = 2  # the kernel's start times are coarse
_ANY_ADDRESS = ("0.0.0.0", "::")
_TCP_LISTEN = "0A"  # as /proc/net/tcp writes that state


@dataclass(frozen=True)
class LocalProcess:
    """A server process on this host."""

    pids: list[int]  # the listener, then its descendants, which may hold the model
    instance: str  # differs after a restart
    argv: list[str]
    environment: dict[str, str] | None  # None when we may not read it
    cwd: Path | None
    started_at: float = math.inf  # seconds since the epoch

    def flag(self, *names: str, env: str | None = None) -> str | None:
        """Return an option's value from its last mention on the command line, or else from the variable `env`.

        For an option that takes no value, only test that the answer is not None: it is the next word, or empty.
        """
        value = self.variable(env) if env else None
        next_words = [*self.argv[1:], ""]
        for word, next_word in zip(self.argv, next_words, strict=True):
            name, equals, attached = word.partition("=")
            if name.replace("_", "-") in names:
                value = attached if equals else next_word
        return value

    def variable(self, name: str) -> str | None:
        """Return an environment variable's value, or None if it is not set or cannot be read."""
        return (self.environment or {}).get(name)

    def runs(self, program: str) -> bool:
        """Return whether the process is that program, or a Python that runs it as a script or module."""
        return _runs(self.argv, program)

    def predates(self, path: Path) -> bool:
        """Return whether the process started before the last change of the file, or of the link to it."""
        changed_at = max(path.stat().st_ctime, path.lstat().st_ctime)
        return changed_at > self.started_at + _START_TIME_SLACK_S

    def own_program(self) -> Path | None:
        """Return the executable, if the process belongs to our own user and the file has not been replaced."""
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(self.pids[0])
            path = Path(process.exe())
            if process.uids().effective == os.geteuid() and not self.predates(path):
                return path
        return None

    def file(self, name: str) -> Path | None:
        """Return the path that the process means by this name, if it exists here."""
        path = Path(name)
        if not path.is_absolute():
            if self.cwd is None:
                return None
            path = self.cwd / path
        with contextlib.suppress(OSError):
            return path if path.exists() else None
        return None


class _Listener(NamedTuple):
    pid: int | None  # None when the system hides it
    address: str


def find_listener(host: str, port: int, program: str) -> LocalProcess | None:
    """Return the process that listens at an address, or None if it is on another machine or cannot be identified.

    Where the system hides the listener's pid, the answer is the only `program` that the socket's owner runs.
    """
    addresses = _own_addresses(host)
    if not addresses:
        return None
    for listener in _listeners(port):
        if listener.address in addresses or listener.address in _ANY_ADDRESS:
            if listener.pid:
                return read_process(listener.pid)
            return _only_server_of(_socket_owners(port), program)
    return None


def _socket_owners(port: int) -> set[int]:
    """Return the ids of the users who listen on a port. Linux shows these even where it hides the process."""
    owners = set()
    for table in ("tcp", "tcp6"):
        try:
            _heading, *rows = Path("/proc/net", table).read_text().split("\n")
        except OSError:
            continue
        for row in filter(None, rows):
            _slot, local_address, _remote_address, state, _queues, _timer, _retries, uid, *_ = row.split()
            if local_address.endswith(f":{port:04X}") and state == _TCP_LISTEN:
                owners.add(int(uid))
    return owners


def _only_server_of(users: set[int], program: str) -> LocalProcess | None:
    """Return the process of `program` that these users run, if there is only one apart from its own children."""
    found = []
    for candidate in psutil.process_iter(["uids", "cmdline"]):
        uids = candidate.info["uids"]
        argv = candidate.info["cmdline"] or []
        if not uids or uids.effective not in users or not _runs(argv, program):
            continue
        if process := read_process(candidate.pid):
            found.append(process)
    children = {pid for process in found for pid in process.pids[1:]}
    servers = [process for process in found if process.pids[0] not in children]
    return servers[0] if len(servers) == 1 else None


def _runs(argv: Sequence[str], program: str) -> bool:
    names = [Path(word).name for word in argv[:3]]  # enough for `python -m module`
    if not names:
        return False
    executable = names[0]
    if executable.lower().startswith("python"):
        return any(name.startswith(program) for name in names)
    return executable.startswith(program)


def read_process(pid: int) -> LocalProcess | None:
    """Return what can be read of a process, or None if it is gone or hidden."""
    try:
        process = psutil.Process(pid)
        cwd = _if_allowed(process.cwd)
        return LocalProcess(
            pids=[pid, *(child.pid for child in process.children(recursive=True))],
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


def _own_addresses(host: str) -> set[str]:
    """Return those of the host name's addresses that belong to this machine."""
    try:
        entries = socket.getaddrinfo(host, None)
    except OSError:
        return set()
    resolved = {str(socket_address[0]) for *_, socket_address in entries}
    ours = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    return {address for address in resolved if address in ours or ipaddress.ip_address(address).is_loopback}


def _listeners(port: int) -> list[_Listener]:
    try:
        sockets = [(each.pid, each.laddr, each.status) for each in psutil.net_connections("tcp")]
    except psutil.AccessDenied:  # macOS lists the whole machine's sockets only for root
        sockets = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                sockets += [(process.pid, each.laddr, each.status) for each in process.net_connections("tcp")]
    return [
        _Listener(pid, address.ip)
        for pid, address, status in sockets
        if address and status == psutil.CONN_LISTEN and address.port == port
    ]
