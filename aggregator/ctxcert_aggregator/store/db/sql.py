"""What a transaction is given, and what a database has to provide. The SQL is the same on SQLite and PostgreSQL."""

import functools
from collections import namedtuple
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ctxcert.errors import CannotMeasure

# Subjects that can be announced, besides the names of nodes. No node can have these names.
EVERY_NODE = "*"
WORK = "*work"


class StoreFailed(CannotMeasure):
    """The database failed, for example on a full disk. The same request may work later."""


class Sql:
    """One transaction. Those that write run one at a time, across all replicas."""

    def __init__(self, execute: Callable[[str, tuple[object, ...]], Any], replica: str = "") -> None:
        self._execute = execute
        self.replica = replica  # the id of this process
        self.announced: set[str] = set()

    def __call__(self, statement: str, *values: object) -> list[Any]:
        """Run one portable statement. Its rows are named tuples."""
        cursor = self._execute(statement, tuple(storable(value) for value in values))
        if not cursor.description:
            return []
        # In the DB-API, a column's name is the first item of its description.
        row_type = _row_type(tuple(column[0] for column in cursor.description))
        return [row_type._make(row) for row in cursor.fetchall()]

    def announce(self, subject: str) -> None:
        """Tell every replica's listeners, once this commits, that a node's answers or access, or the work, changed."""
        self.announced.add(subject)

    def live_replicas(self) -> set[str]:
        """Return the ids of the replicas that are running."""
        return {self.replica}


def storable(value: object) -> object:
    """Return a value without NUL characters. Names and errors from other programs may have them; PostgreSQL cannot."""
    return value.replace("\0", "\ufffd") if isinstance(value, str) else value


@functools.cache
def _row_type(columns: tuple[str, ...]) -> Any:
    return namedtuple("Row", columns, rename=True)


class Connection(Protocol):
    """A connection for one thread. It either writes or only reads, and a reader sees one moment of the store."""

    def transaction(self) -> AbstractContextManager[Sql]:
        """Open a transaction. It raises StoreFailed for the database's own errors."""

    def close(self) -> None: ...
