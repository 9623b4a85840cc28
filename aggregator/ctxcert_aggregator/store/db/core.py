"""The store's two threads, and the decorators that make a function one transaction on them."""

import asyncio
import contextlib
import functools
import secrets
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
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


class Refused(ExpectedError):
    """The request is wrong, and would be wrong again. Its transaction is rolled back."""


def connect(location: Path | str, replica: str = "0", *, writes: bool) -> Connection:
    """To a SQLite file, or to PostgreSQL by its URL. A connection that writes brings the schema up to date."""
    if isinstance(location, Path):
        return SqliteConnection(location, replica, writes=writes)
    try:
        from ctxcert_aggregator.store.db.postgres import PostgresConnection
    except ImportError:
        raise ConfigError('a PostgreSQL database needs the extra: run pip install ".[postgres]"') from None
    return PostgresConnection(location, replica, writes=writes)


class Store:
    """Reads have a thread of their own, so that a dashboard holds up no sample, and no commit a reader."""

    def __init__(self, location: Path | str) -> None:
        self._location = location
        self._replica = str(secrets.randbits(31))
        self._threads = {writes: ThreadPoolExecutor(1, thread_name_prefix="store") for writes in (True, False)}
        self._connections: dict[bool, Connection] = {}
        self._hearing: asyncio.Task[None] | None = None
        self.listeners: list[Callable[[str], None]] = []
        # False while announcements may be lost. What was read before must then not be used again.
        self.hears_all = isinstance(location, Path)

    async def __aenter__(self) -> Self:
        try:
            for writes, thread in self._threads.items():
                opening = thread.submit(connect, self._location, self._replica, writes=writes)
                self._connections[writes] = await asyncio.wrap_future(opening)
            if isinstance(self._location, str):
                from ctxcert_aggregator.store.db.postgres import hear

                self._hearing = asyncio.create_task(hear(self._location, self._replica, self._tell, self._set_hearing))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for writes, thread in self._threads.items():
            if writes in self._connections:
                thread.submit(self._connections[writes].close)
            thread.shutdown()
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
        def atomically() -> T:
            sql = None
            try:
                with self._connections[writes].transaction() as sql:
                    return body(sql)
            finally:
                # From here, since the caller may have been cancelled; and after a failure, since a commit whose
                # answer was lost may have happened. The listeners run before the caller goes on.
                for subject in sql.announced if sql else ():
                    loop.call_soon_threadsafe(self._tell, subject)

        loop = asyncio.get_running_loop()
        return await asyncio.wrap_future(self._threads[writes].submit(atomically))


def transaction(body: Callable[Concatenate[Sql, P], T]) -> Callable[Concatenate[Store, P], Awaitable[T]]:
    return _on_store(body, writes=True)


def query(body: Callable[Concatenate[Sql, P], T]) -> Callable[Concatenate[Store, P], Awaitable[T]]:
    """A transaction that only reads, and so waits for no other."""
    return _on_store(body, writes=False)


def _on_store(body: Callable[Concatenate[Sql, P], T], *, writes: bool) -> Callable[Concatenate[Store, P], Awaitable[T]]:
    @functools.wraps(body)
    async def call(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await store.transact(lambda sql: body(sql, *args, **kwargs), writes=writes)

    return call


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
