"""The TCP sockets of every network namespace on this host, and the processes that own them. Linux only."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from ctxcert_agent.processes.local import LocalProcess, ProcessTree, read_process

# As /proc/net/tcp writes these states.
_ESTABLISHED = "01"
_LISTENING = "0A"

IsServer = Callable[[LocalProcess], bool]


class Socket(NamedTuple):
    """One row of a socket table. Addresses stay as the kernel writes them, and are only compared."""

    state: str
    address: str
    port: int
    peer: str
    uid: int
    inode: int


@dataclass(frozen=True)
class Network:
    """A network namespace, by the processes in it. Every user may read its tables."""

    pids: tuple[int, ...]

    def listeners(self) -> list[Socket]:
        return self._sockets(_LISTENING)

    def peers_of(self, port: int) -> set[str]:
        """Return the far ends of the connections that have come in at a port."""
        return {each.peer for each in self._sockets(_ESTABLISHED) if each.port == port}

    def _sockets(self, state: str) -> list[Socket]:
        for pid in self.pids:
            with contextlib.suppress(OSError):  # it has ended, and the next one shows the same
                return _read_tables(pid, state)
        return []


def _read_tables(pid: int, state: str) -> list[Socket]:
    rows = Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]
    with contextlib.suppress(FileNotFoundError):  # a kernel without IPv6
        rows += Path(f"/proc/{pid}/net/tcp6").read_text().splitlines()[1:]
    sockets = []
    for row in rows:
        _slot, local, peer, its_state, _queues, _timer, _retries, uid, _timeout, inode, *_ = row.split()
        if its_state == state:
            address, _, port = local.partition(":")
            sockets.append(Socket(state, address, int(port, 16), peer, int(uid), int(inode)))
    return sockets


def networks() -> list[Network]:
    """Return every network namespace that has a process in view. The inode of its table tells one from another."""
    pids_by_table: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            pids_by_table.setdefault(Path(f"/proc/{pid}/net/tcp").stat().st_ino, []).append(pid)
    return [Network(tuple(pids)) for pids in pids_by_table.values()]


def network_of(pid: int) -> Network:
    return next((network for network in networks() if pid in network.pids), Network(()))


def servers_in(network: Network, is_server: IsServer) -> dict[int, LocalProcess]:
    """Return the servers that listen in a network, by port. A port that has any other owner too is left out."""
    listeners = network.listeners()
    if not listeners:
        return {}
    tree = ProcessTree()
    pids_by_inode = _owners(network.pids, {listener.inode for listener in listeners})
    servers_by_pid = {pid: _server(pid, is_server, tree) for pid in set(pids_by_inode.values())}
    hidden = [listener for listener in listeners if listener.inode not in pids_by_inode]
    candidates = _servers_of_users(network, {listener.uid for listener in hidden}, is_server, tree)

    owners_by_port: dict[int, list[LocalProcess | None]] = {}
    for listener in listeners:
        if listener in hidden:
            owner = _deduced_owner(listener, hidden, candidates.get(listener.uid, []))
        else:
            owner = servers_by_pid[pids_by_inode[listener.inode]]
        owners_by_port.setdefault(listener.port, []).append(owner)
    servers = {}
    for port, (owner, *others) in owners_by_port.items():
        if owner and all(other == owner for other in others):
            servers[port] = owner
    return servers


def _server(pid: int, is_server: IsServer, tree: ProcessTree) -> LocalProcess | None:
    process = read_process(pid, tree)
    return process if process and is_server(process) else None


def _owners(pids: Iterable[int], inodes: Collection[int]) -> dict[int, int]:
    """Return the process that holds each socket, where we may look. Of a parent and its children it is the parent."""
    wanted = {f"socket:[{inode}]": inode for inode in inodes}
    holders: dict[int, list[int]] = {}
    for pid in pids:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(FileNotFoundError, KeyError):
                    holders.setdefault(wanted[str(Path(descriptor).readlink())], []).append(pid)
    return {inode: eldest(pids) for inode, pids in holders.items()}


def eldest(pids: list[int]) -> int:
    """Return the first of these processes whose parent is not among them. Children inherit their parent's sockets."""
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(pid).ppid() not in pids:
                return pid
    return pids[0]


def _servers_of_users(
    network: Network, users: set[int], is_server: IsServer, tree: ProcessTree
) -> dict[int, list[LocalProcess]]:
    servers: dict[int, list[LocalProcess]] = {}
    for pid in network.pids if users else ():
        with contextlib.suppress(psutil.Error):
            user = psutil.Process(pid).uids().effective
            if user in users and (server := _server(pid, is_server, tree)):
                servers.setdefault(user, []).append(server)
    return servers


def _deduced_owner(listener: Socket, hidden: list[Socket], servers: list[LocalProcess]) -> LocalProcess | None:
    """Return which of another user's servers owns a socket, if that follows from what every user may read.

    It does if the server was told to take that port, or if the user has no other port that the server could have.
    """
    ports = [str(each.port) for each in hidden if each.uid == listener.uid]
    port = str(listener.port)
    children = {pid for server in servers for pid in server.pids[1:]}
    told = [server for server in servers if server.flag("--port") == port]
    told = [server for server in told if not any(server.pid in other.pids[1:] for other in told)]
    if len(told) == 1:
        # With two sockets on the port, the server may have one address and a forwarder the other.
        return told[0] if ports.count(port) == 1 or not told[0].flag("--host") else None
    parents = [server for server in servers if server.pid not in children]
    if len(parents) != 1 or parents[0].flag("--port"):
        return None
    childrens_ports = {child.flag("--port") for child in parents[0].descendants()}
    return parents[0] if set(ports) - childrens_ports == {port} else None
