"""The store in PostgreSQL, which several replicas may share.

One advisory lock puts the writing transactions of all replicas in a row, as SQLite does by itself. That is what hands
out work once, holds the fleet to its cap, and makes sequence numbers commit in their order.
"""

import asyncio
import contextlib
import functools
import os
import re
import socket
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
import structlog
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ctxcert.errors import ConfigError
from ctxcert_aggregator.store.db.schema import MIGRATIONS
from ctxcert_aggregator.store.db.sql import Sql, StoreFailed

log = structlog.get_logger()

# Advisory locks are named by two numbers. A replica holds (_REPLICAS, its id) for as long as it lives.
_WRITER, _REPLICAS = 0x63747801, 0x63747802
_CHANNEL = "ctxcert"
_PING_S, _RETRY_S, _PATIENCE_S = 5, 0.5, 20
_UNLESS_GIVEN = {
    "application_name": "ctxcert",
    "target_session_attrs": "read-write",
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
# A replica that hangs must not keep its locks, and an acknowledged sample must survive a crash.
_SESSION = f"""SET idle_in_transaction_session_timeout = '{_PATIENCE_S}s'; SET lock_timeout = '{3 * _PATIENCE_S}s';
    SET synchronous_commit = on; SET default_transaction_isolation = 'read committed'"""
_TYPES = {"BLOB": "BYTEA", "INTEGER": "BIGINT", "TEXT": 'TEXT COLLATE "C"'}  # which sorts as SQLite and Python do


def _parameters(url: str) -> dict[str, Any]:
    try:
        return _UNLESS_GIVEN | conninfo_to_dict(url) | {"client_encoding": "utf8"}
    except psycopg.Error:  # its message would quote the password
        raise ConfigError("`database` is not a URL that PostgreSQL can read") from None


def _name(url: str) -> str:
    parameters = _parameters(url)
    return f"the database {parameters.get('dbname', '')} on {parameters.get('host', 'this host')}"


def _cause(error: psycopg.Error) -> str:
    return " ".join(str(error).split())


@functools.lru_cache(maxsize=1024)
def _with_placeholders(statement: str) -> str:
    return statement.replace("%", "%%").replace("?", "%s")


class _Sql(Sql):
    def live_replicas(self) -> set[str]:
        locks = self(
            f"SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND classid = {_REPLICAS} AND granted"
            " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
        return {self.replica, *(str(row.objid) for row in locks)}


class PostgresConnection:
    def __init__(self, url: str, replica: str, *, writes: bool) -> None:
        self._url, self._replica = url, replica
        lock = f"BEGIN; SELECT pg_advisory_xact_lock({_WRITER}, 0)"
        self._begin_with = lock if writes else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        self._connection: psycopg.Connection[Any] | None = None
        try:
            with self.transaction() as sql:
                _migrate(sql, _name(url), may=writes)
        except BaseException:
            self.close()
            raise

    def _begin(self) -> psycopg.Connection[Any]:
        if self._connection:
            try:
                self._connection.execute(self._begin_with, prepare=False)
                return self._connection
            except psycopg.Error:
                if not self._connection.closed:
                    raise
        # Nothing has been done yet, so a connection that died while it was idle costs no error.
        self._connection = psycopg.connect(make_conninfo(**_parameters(self._url)), autocommit=True)
        self._connection.execute(_SESSION)
        self._connection.execute(self._begin_with, prepare=False)
        return self._connection

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Sql]:
        try:
            connection = self._begin()
            sql = _Sql(lambda text, values: connection.execute(_with_placeholders(text), values), self._replica)
            try:
                yield sql
            except BaseException:
                with contextlib.suppress(psycopg.Error):
                    connection.rollback()
                raise
            if sql.announced:
                messages = [f"{self._replica} {subject}" for subject in sql.announced]
                connection.execute("SELECT pg_notify(%s, each) FROM unnest(%s::text[]) AS each", (_CHANNEL, messages))
            connection.commit()
        except psycopg.Error as error:
            self.close()
            raise StoreFailed(f"{_name(self._url)} failed: {_cause(error)}") from None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


def _migrate(sql: Sql, name: str, *, may: bool) -> None:
    tables = {row[0] for row in sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")}
    if tables and "ctxcert_migrations" not in tables:
        raise ConfigError(f"{name} holds some other program's tables; give ctxcert a database of its own")
    if sql("SHOW server_encoding")[0][0] != "UTF8" or int(sql("SHOW server_version_num")[0][0]) < 140000:
        raise ConfigError(f"{name} must have the encoding UTF8, on PostgreSQL 14 or later")
    applied = {row.name for row in sql("SELECT name FROM ctxcert_migrations")} if tables else set()
    if unknown := sorted(applied - MIGRATIONS.keys()):
        raise ConfigError(f"{name} was written by a newer ctxcert (it has the migration {unknown[0]}); upgrade ctxcert")
    if not may:
        return
    if not tables:
        sql("CREATE TABLE ctxcert_migrations (name TEXT PRIMARY KEY)")
    for migration in (migration for migration in MIGRATIONS if migration not in applied):
        for statement in MIGRATIONS[migration]:
            sql(re.sub(r"\b(BLOB|INTEGER|TEXT)\b", lambda found: _TYPES[found[0]], statement))
        sql("INSERT INTO ctxcert_migrations VALUES (?)", migration)


async def hear(url: str, replica: str, tell: Callable[[str], None], set_hearing: Callable[[bool], None]) -> None:
    """Pass on what the other replicas announce, and show them that this one is alive. Runs until cancelled."""
    said = ""
    while True:
        try:
            conninfo = make_conninfo(**_parameters(url))
            async with await psycopg.AsyncConnection.connect(conninfo, autocommit=True) as connection:
                await _promptly(connection, f"SET idle_session_timeout = '{_PATIENCE_S}s'; LISTEN {_CHANNEL}")
                await _promptly(connection, f"SELECT pg_advisory_lock_shared({_REPLICAS}, {replica})")
                set_hearing(True)
                said = ""
                while True:
                    async for notice in connection.notifies(timeout=_PING_S):
                        sender, _, subject = notice.payload.partition(" ")
                        if sender != replica:
                            tell(subject)
                    await _promptly(connection, "SELECT 1")
        except psycopg.Error as error:
            set_hearing(False)
            if said != _cause(error):
                log.warning("no link to the database", reason=(said := _cause(error)))
            await asyncio.sleep(_RETRY_S)


async def _promptly(connection: psycopg.AsyncConnection[Any], statement: str) -> None:
    """TCP notices neither a server that hangs nor a cut behind a pooler, and cancelling would wait for them too."""

    def cut() -> None:
        with contextlib.suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as wire:
            wire.shutdown(socket.SHUT_RDWR)

    timer = asyncio.get_running_loop().call_later(_PING_S, cut)
    try:
        await connection.execute(statement)
    finally:
        timer.cancel()
