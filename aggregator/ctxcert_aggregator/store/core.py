"""The store's thread, and the decorator that makes a function one transaction on it."""

import asyncio
import functools
import itertools
import sqlite3
import uuid
from collections import namedtuple
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ctxcert.errors import CannotMeasure, ExpectedError
from ctxcert_aggregator.store.schema import open_database

P = ParamSpec("P")
T = TypeVar("T")
EVERY_NODE = "*"  # no node can have this name


class Refused(ExpectedError):
    """The request is wrong, and would be wrong again. Its transaction is rolled back."""


class StoreFailed(CannotMeasure):
    """Such as on a full disk. The same request may work later."""


class Sql:
    """One transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.announced: set[str] = set()

    def __call__(self, statement: str, *values: object) -> list[Any]:
        """Run one portable statement. Its rows are named tuples."""
        cursor = self._connection.execute(statement, values)
        row = _row_type(tuple(column[0] for column in cursor.description or ()))
        return [row(*values) for values in cursor]

    def announce(self, node: str) -> None:
        """Once this commits, the store's listeners hear that the node's answers or its access have changed."""
        self.announced.add(node)


class Store:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self.listeners: list[Callable[[str], None]] = []

    async def __aenter__(self) -> Self:
        self._db = await asyncio.wrap_future(self._thread.submit(open_database, self._path))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._thread.submit(self._db.close)
        self._thread.shutdown()

    async def transact(self, body: Callable[[Sql], T]) -> T:
        def atomically() -> T:
            with self._db.conn as connection:
                # A deferred one would fail at its first write if a backup had written since its first read.
                connection.execute("BEGIN IMMEDIATE")
                result = body(sql := Sql(connection))
            # From here, since the caller may have been cancelled. They run before it goes on.
            for listener, node in itertools.product(self.listeners, sql.announced):
                loop.call_soon_threadsafe(listener, node)
            return result

        loop = asyncio.get_running_loop()
        try:
            return await asyncio.wrap_future(self._thread.submit(atomically))
        except sqlite3.Error as error:
            raise StoreFailed(f"the store {self._path} failed: {error}") from None


def transaction(body: Callable[Concatenate[Sql, P], T]) -> Callable[Concatenate[Store, P], Awaitable[T]]:
    @functools.wraps(body)
    async def call(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await store.transact(lambda sql: body(sql, *args, **kwargs))

    return call


@functools.cache
def _row_type(columns: tuple[str, ...]) -> Any:
    return namedtuple("Row", columns, rename=True)


def insert(sql: Sql, table: str, **columns: object) -> None:
    sql(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})", *columns.values())


def update(sql: Sql, table: str, key: tuple[str, object], **columns: object) -> None:
    assignments = ", ".join(f"{column} = ?" for column in columns)
    sql(f"UPDATE {table} SET {assignments} WHERE {key[0]} = ?", *columns.values(), key[1])


def next_number(sql: Sql, counter: str) -> int:
    return int(sql("UPDATE counters SET value = value + 1 WHERE name = ? RETURNING value", counter)[0].value)


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def ms(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)


def moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
