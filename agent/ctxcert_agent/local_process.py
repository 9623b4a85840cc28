"""The local process behind a backend's address: what it was started with, and which files it holds."""

import contextlib
import ipaddress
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

    def flag(self, *names: str, env: str | None = None) -> str | None:
        """The value of an option; the last mention wins, and the environment comes after the command line."""
        value = (self.environment or {}).get(env) if env else None
        for word, following in zip(self.argv, [*self.argv[1:], ""], strict=True):
            name, equals, attached = word.partition("=")
            if name.replace("_", "-") in names:
                value = attached if equals else following
        return value

    def runs(self, *programs: str) -> bool:
        """Whether the program, or the script or module of an interpreter, is one of these."""
        return any(Path(word).name.startswith(programs) for word in self.argv[:3])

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


def find_listener(host: str, port: int) -> LocalProcess | None:
    """None when the address is another machine's, or the process is not ours to see."""
    addresses = _own_addresses(host)
    if not addresses:
        return None
    for pid, listening in _listeners(port):
        if listening in addresses or listening in ("0.0.0.0", "::"):
            return read_process(pid)
    return None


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


def _listeners(port: int) -> Sequence[tuple[int, str]]:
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
        if pid and address and status == psutil.CONN_LISTEN and address.port == port
    ]
