"""What a state directory is, and which one a command uses when none is named.

Only this module decides that, from the files that are there. Shell completion imports it, so it stays light.
"""

import enum
import os
from pathlib import Path
from typing import NamedTuple

from ctxcert.errors import ConfigError
from ctxcert.system.state import ADMIN_SOCKET, AGENT_SOCKET, IDENTITY_FILE, NODE_FILE, RUN_DIR
from ctxcert_aggregator.admin.file_names import AUTHORITY_FILE, STORE_FILE
from ctxcert_cli.connect.paths import default_state_dir, login_dir, service_state_dir


class Kind(enum.Enum):
    AGENT = enum.auto()
    AGGREGATOR = enum.auto()  # a fleet's
    LOGIN = enum.auto()
    LOCAL_STORE = enum.auto()  # the store of `ctxcert certify`
    UNREADABLE = enum.auto()  # it exists, but this user may not look inside


class StateDir(NamedTuple):
    path: Path
    kinds: frozenset[Kind]  # none if it is empty or missing, and several if it was given to several commands
    agent_socket: Path | None
    has_admin_socket: bool
    has_identity: bool  # an agent's or a login's
    has_store: bool  # a SQLite file, whether a fleet's or that of `certify`

    @property
    def leads_to_fleet(self) -> bool:
        """Whether an aggregator may be reached from here. An unreadable directory is taken to be a service's."""
        return self.has_identity or Kind.AGGREGATOR in self.kinds or Kind.UNREADABLE in self.kinds


def resolve(path: Path) -> StateDir:
    """Return what a state directory is. A path that is not a directory is taken to be an agent's socket."""

    def has(name: str) -> bool:
        return os.path.lexists(path / name)

    agent_socket = _find_agent_socket(path)
    kinds = set()
    if agent_socket or has(NODE_FILE):
        kinds.add(Kind.AGENT)
    if has(AUTHORITY_FILE) or has(ADMIN_SOCKET):
        kinds.add(Kind.AGGREGATOR)
    if has(IDENTITY_FILE) and not has(NODE_FILE):
        kinds.add(Kind.LOGIN)
    if has(STORE_FILE) and not has(AUTHORITY_FILE):  # a fleet's store is only ever read through its aggregator
        kinds.add(Kind.LOCAL_STORE)
    if os.path.isdir(path) and not os.access(path, os.X_OK):  # noqa: PTH112 - Path.is_dir raises where it may not look
        kinds.add(Kind.UNREADABLE)
    return StateDir(
        path=path,
        kinds=frozenset(kinds),
        agent_socket=agent_socket,
        has_admin_socket=has(ADMIN_SOCKET),
        has_identity=has(IDENTITY_FILE),
        has_store=has(STORE_FILE),
    )


def _find_agent_socket(path: Path) -> Path | None:
    socket = path / AGENT_SOCKET if os.path.isdir(path) else path  # noqa: PTH112 - as above
    return socket if os.path.lexists(socket) else None


def default_admin_dir() -> Path:
    """Return the directory for admin commands: that of an aggregator running on this host, or else a login."""
    aggregator = resolve(service_state_dir("aggregator"))
    if not aggregator.has_admin_socket and os.path.lexists(login_dir()):
        return login_dir()
    return aggregator.path


def default_reader_dir(*, with_agents: bool = True) -> Path:
    """Return the first that is here of a running agent, a running aggregator, a login and `certify`'s store."""
    if with_agents:
        for path in (RUN_DIR, service_state_dir("agent")):
            if resolve(path).agent_socket:
                return path
    if resolve(service_state_dir("aggregator")).has_admin_socket:
        return service_state_dir("aggregator")
    if Kind.LOGIN in resolve(login_dir()).kinds:
        return login_dir()
    if resolve(default_state_dir()).has_store:
        return default_state_dir()
    raise ConfigError(
        "there is no agent, aggregator or login here, and nothing has been certified",
        "run `ctxcert certify`, or pass --state-dir",
    )
