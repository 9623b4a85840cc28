"""The store's two threads, and the decorators that make a function one transaction on them."""

import asyncio
import contextlib
import functools
import secrets
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

from ctxcert.errors import ConfigError, ExpectedError
from ctxcert_aggregator.store.db.sql import EVERY_NODE as EVERY_NODE
from ctxcert_aggregator.store.db.sql import WORK as WORK
from ctxcert_aggregator.store.db.sql import Connection
from ctxcert_aggregator.store.db.sql import Sql as Sql
from ctxcert_aggregator.store.db.sql import StoreFailed as StoreFailed
from ctxcert_aggregator.store.db.sqlite import SqliteConnection

P = ParamSpec("P")
T = TypeVar("T")

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)


class Refused(ExpectedError):
    """The request is wrong, and would be wrong again. Its transaction is rolled back."""


def connect(location: Path | str, replica: str = "0", *, writes: bool) -> Connection:
    """Open a SQLite file, or PostgreSQL by its URL. A connection that writes brings the schema up to date."""
    if isinstance(location, Path):
        return SqliteConnection(location, replica, writes=writes)
    try:
        from ctxcert_aggregator.store.db.postgres import PostgresConnection
    except ImportError:
        raise ConfigError('a PostgreSQL database needs the extra: run pip install ".[postgres]"') from None
    return PostgresConnection(location, replica, writes=writes)


class _StoreThread:
    """A thread, and the one connection that it uses."""

    _connection: Connection

    def __init__(self, *, writes: bool) -> None:
        self._writes = writes
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._is_open = False

    async def open(self, location: Path | str, replica: str) -> None:
        self._connection = await self.run(lambda: connect(location, replica, writes=self._writes))
        self._is_open = True

    def close(self) -> None:
        if self._is_open:
            self._executor.submit(self._connection.close)
        self._executor.shutdown()

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._executor.submit(work))

    def transaction(self) -> contextlib.AbstractContextManager[Sql]:
        """Begin a transaction. Only work that runs on the thread may call this."""
        return self._connection.transaction()


class Store:
    """An open store. Reads have a thread of their own, so that reads and writes never hold each other up."""

    def __init__(self, location: Path | str) -> None:
        self._location = location
        self._replica = str(secrets.randbits(31))
        self._writer = _StoreThread(writes=True)
        self._reader = _StoreThread(writes=False)
        self._hearing: asyncio.Task[None] | None = None
        # Each is called with the subject of every announcement: a node's name, EVERY_NODE or WORK.
        self.listeners: list[Callable[[str], None]] = []
        # False while announcements may be lost. What was read before must then not be used again.
        self.hears_all = isinstance(location, Path)

    async def __aenter__(self) -> Self:
        try:
            await self._writer.open(self._location, self._replica)  # first, since it migrates
            await self._reader.open(self._location, self._replica)
            if isinstance(self._location, str):
                from ctxcert_aggregator.store.db.postgres import hear

                self._hearing = asyncio.create_task(hear(self._location, self._replica, self._tell, self._set_hearing))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()
        self._reader.close()
        if self._hearing:
            self._hearing.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._hearing

    def _tell(self, subject: str) -> None:
        for listener in self.listeners:
            listener(subject)

    def _set_hearing(self, hears_all: bool) -> None:
        if hears_all != self.hears_all:
            self.hears_all = hears_all
            self._tell(EVERY_NODE)

    async def transact(self, body: Callable[[Sql], T], *, writes: bool = True) -> T:
        """Run `body` as one transaction. The listeners hear its announcements before the caller goes on."""
        loop = asyncio.get_running_loop()
        thread = self._writer if writes else self._reader

        def atomically() -> T:
            sql = None
            try:
                with thread.transaction() as sql:
                    return body(sql)
            finally:
                # This is done on the thread, since the caller may have been cancelled. It is also done after a
                # failure, since a commit whose answer was lost may have happened.
                if sql is not None:
                    for subject in sql.announced:
                        loop.call_soon_threadsafe(self._tell, subject)

        return await thread.run(atomically)


def transaction(body: Callable[Concatenate[Sql, P], T]) -> Callable[Concatenate[Store, P], Awaitable[T]]:
    """Make a function one transaction. The result is awaited, and takes the store in place of `sql`."""
    return _on_store(body, writes=True)


def query(body: Callable[Concatenate[Sql, P], T]) -> Callable[Concatenate[Store, P], Awaitable[T]]:
    """Make a function a transaction that only reads, and so waits for no writer."""
    return _on_store(body, writes=False)


def _on_store(body: Callable[Concatenate[Sql, P], T], *, writes: bool) -> Callable[Concatenate[Store, P], Awaitable[T]]:
    @functools.wraps(body)
    async def call(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await store.transact(lambda sql: body(sql, *args, **kwargs), writes=writes)

    return call


def placeholders(count: int) -> str:
    """Return "?, ?, ?" with as many marks as asked for."""
    return ", ".join(["?"] * count)


def insert(sql: Sql, table: str, **columns: object) -> None:
    sql(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({placeholders(len(columns))})", *columns.values())


def update(sql: Sql, table: str, key: tuple[str, object], **columns: object) -> None:
    """Set columns in one row. `key` is the name of the key column and its value."""
    key_column, key_value = key
    assignments = ", ".join(f"{column} = ?" for column in columns)
    sql(f"UPDATE {table} SET {assignments} WHERE {key_column} = ?", *columns.values(), key_value)


def new_id() -> str:
    return uuid.uuid4().hex[:16]


def ms(when: datetime) -> int:
    """Return a time as the store keeps it: whole milliseconds since the epoch."""
    return (when - _EPOCH) // _MILLISECOND


def moment(milliseconds: int) -> datetime:
    """Return the time that a stored number stands for. `ms` gives exactly that number back."""
    return _EPOCH + timedelta(milliseconds=milliseconds)


def moment_or_none(milliseconds: int | None) -> datetime | None:
    return moment(milliseconds) if milliseconds else None
