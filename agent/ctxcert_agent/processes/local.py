"""The local process behind a backend's address: what it was started with, and which files it holds."""

import contextlib
import ipaddress
import math
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")


@dataclass(frozen=True)
class LocalProcess:
    pids: list[int]  # the listener and its descendants, which may hold the model
    instance: str  # differs after a restart
    argv: list[str]
    environment: dict[str, str] | None  # None when it is not ours to read
    cwd: Path | None
    started_at: float = math.inf  # seconds since the epoch

    def flag(self, *names: str, env: str | None = None) -> str | None:
        """The value of an option; the last mention wins, and the environment comes after the command line."""
        value = (self.environment or {}).get(env) if env else None
        for word, following in zip(self.argv, [*self.argv[1:], ""], strict=True):
            name, equals, attached = word.partition("=")
            if name.replace("_", "-") in names:
                value = attached if equals else following
        return value

    def runs(self, program: str) -> bool:
        return _runs(self.argv, program)

    def predates(self, path: Path) -> bool:
        """Whether the file, or the link to it, changed after the process started. Start times are coarse."""
        return max(path.stat().st_ctime, path.lstat().st_ctime) > self.started_at + 2

    def own_program(self) -> Path | None:
        """Its executable, if the process is our own user's and the file has not been replaced since."""
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(self.pids[0])
            path = Path(process.exe())
            if process.uids().effective == os.geteuid() and not self.predates(path):
                return path
        return None

    def file(self, name: str) -> Path | None:
        """A path that the process named, if it exists here."""
        path = Path(name)
        if not path.is_absolute():
            if self.cwd is None:
                return None
            path = self.cwd / path
        with contextlib.suppress(OSError):
            return path if path.exists() else None
        return None


def find_listener(host: str, port: int, program: str) -> LocalProcess | None:
    """None when the address is another machine's, or the process cannot be told."""
    addresses = _own_addresses(host)
    for pid, listening in _listeners(port) if addresses else ():
        if listening in addresses or listening in ("0.0.0.0", "::"):
            return read_process(pid) if pid else _only_server_of(_socket_owners(port), program)
    return None


def _socket_owners(port: int) -> set[int]:
    """Linux hides which of another user's processes has a socket, but not whose it is."""
    owners = set()
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows = [line.split() for line in Path("/proc/net", table).read_text().splitlines()[1:]]
            owners |= {int(row[7]) for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"}
    return owners


def _only_server_of(users: set[int], program: str) -> LocalProcess | None:
    theirs = [
        process
        for process in psutil.process_iter(["uids", "cmdline"])
        if process.info["uids"]
        and process.info["uids"].effective in users
        and _runs(process.info["cmdline"] or [], program)
    ]
    found = [process for candidate in theirs if (process := read_process(candidate.pid))]
    children = {pid for process in found for pid in process.pids[1:]}
    servers = [process for process in found if process.pids[0] not in children]
    return servers[0] if len(servers) == 1 else None


def _runs(argv: Sequence[str], program: str) -> bool:
    """Whether that is the program, or an interpreter's script or module."""
    words = argv[:3] if argv and Path(argv[0]).name.lower().startswith("python") else argv[:1]
    return any(Path(word).name.startswith(program) for word in words)


def read_process(pid: int) -> LocalProcess | None:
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
    try:
        resolved = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except OSError:
        return set()
    ours = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    return {address for address in resolved if address in ours or ipaddress.ip_address(address).is_loopback}


def _listeners(port: int) -> Sequence[tuple[int | None, str]]:
    try:
        sockets = [(c.pid, c.laddr, c.status) for c in psutil.net_connections("tcp")]
    except psutil.AccessDenied:  # macOS lists the whole machine's sockets only for root
        sockets = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                sockets += [(process.pid, c.laddr, c.status) for c in process.net_connections("tcp")]
    return [
        (pid, address.ip)
        for pid, address, status in sockets
        if address and status == psutil.CONN_LISTEN and address.port == port
    ]
