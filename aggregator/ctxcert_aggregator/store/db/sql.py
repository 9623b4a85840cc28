"""What a transaction is given, and what a database has to provide. The SQL is the same on SQLite and PostgreSQL."""

import functools
from collections import namedtuple
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ctxcert.errors import CannotMeasure

# Announcements, beside the names of nodes. No node can have these.
EVERY_NODE, WORK = "*", "*work"


class StoreFailed(CannotMeasure):
    """Such as on a full disk. The same request may work later."""


class Sql:
    """One transaction. Those that write run one at a time, across all replicas."""

    def __init__(self, execute: Callable[[str, tuple[object, ...]], Any], replica: str = "") -> None:
        self._execute = execute
        self.replica = replica  # the id of this process
        self.announced: set[str] = set()

    def __call__(self, statement: str, *values: object) -> list[Any]:
        """Run one portable statement. Its rows are named tuples."""
        cursor = self._execute(statement, tuple(map(storable, values)))
        if not cursor.description:
            return []
        row = _row_type(tuple(column[0] for column in cursor.description))
        return [row._make(values) for values in cursor.fetchall()]

    def announce(self, subject: str) -> None:
        """Once this commits, every replica's listeners hear that a node's answers or access, or the work, changed."""
        self.announced.add(subject)

    def live_replicas(self) -> set[str]:
        return {self.replica}


def storable(value: object) -> object:
    """Names and errors come from other programs, and PostgreSQL refuses this character in text."""
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value


@functools.cache
def _row_type(columns: tuple[str, ...]) -> Any:
    return namedtuple("Row", columns, rename=True)


class Connection(Protocol):
    """Used by one thread. It either writes or only reads, and a reader sees one moment of the store."""

    def transaction(self) -> AbstractContextManager[Sql]:
        """Raises StoreFailed for the database's own errors."""

    def close(self) -> None: ...
