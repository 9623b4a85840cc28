"""The store in PostgreSQL, which several replicas may share.

One advisory lock makes the writing transactions of all replicas run one at a time, as in SQLite. That is what hands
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
_WRITER = 0x63747801
_REPLICAS = 0x63747802
_CHANNEL = "ctxcert"
_OLDEST_SERVER = 140000  # as server_version_num gives it
_PING_S = 5
_RETRY_S = 0.5
_IDLE_TIMEOUT_S = 20
_DEFAULT_PARAMETERS = {
    "application_name": "ctxcert",
    "target_session_attrs": "read-write",
    "connect_timeout": 5,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
# A replica that hangs must not keep its locks, and an acknowledged sample must survive a crash.
_SESSION_SETTINGS = f"""
    SET idle_in_transaction_session_timeout = '{_IDLE_TIMEOUT_S}s';
    SET lock_timeout = '{3 * _IDLE_TIMEOUT_S}s';
    SET synchronous_commit = on;
    SET default_transaction_isolation = 'read committed'
"""
# The schema is written with SQLite's types. The collation "C" sorts as SQLite and Python do.
_TYPES = {"BLOB": "BYTEA", "INTEGER": "BIGINT", "TEXT": 'TEXT COLLATE "C"'}


def _parameters(url: str) -> dict[str, Any]:
    try:
        return _DEFAULT_PARAMETERS | conninfo_to_dict(url) | {"client_encoding": "utf8"}
    except psycopg.Error:  # its message would quote the password
        raise ConfigError("`database` is not a URL that PostgreSQL can read") from None


def _name(url: str) -> str:
    """Return a name for the database that can be shown in a message, since it has no password."""
    parameters = _parameters(url)
    return f"the database {parameters.get('dbname', '')} on {parameters.get('host', 'this host')}"


def _cause(error: psycopg.Error) -> str:
    """Return an error's message as one line."""
    return " ".join(str(error).split())


@functools.lru_cache(maxsize=1024)
def _with_placeholders(statement: str) -> str:
    """Return a statement with psycopg's placeholders in place of SQLite's."""
    return statement.replace("%", "%%").replace("?", "%s")


class _PostgresSql(Sql):
    def live_replicas(self) -> set[str]:
        locks = self(
            f"SELECT objid FROM pg_locks WHERE locktype = 'advisory' AND classid = {_REPLICAS} AND granted"
            " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
        return {self.replica, *(str(row.objid) for row in locks)}


class PostgresConnection:
    def __init__(self, url: str, replica: str, *, writes: bool) -> None:
        self._url = url
        self._replica = replica
        if writes:
            self._begin_with = f"BEGIN; SELECT pg_advisory_xact_lock({_WRITER}, 0)"
        else:
            self._begin_with = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        self._connection: psycopg.Connection[Any] | None = None
        try:
            with self.transaction() as sql:
                applied = _check_database(sql, _name(url))
                if writes:
                    _migrate(sql, applied)
        except BaseException:
            self.close()
            raise

    def _begin(self) -> psycopg.Connection[Any]:
        """Begin a transaction, on a new connection if there is none or it has died."""
        if self._connection:
            try:
                self._connection.execute(self._begin_with, prepare=False)
                return self._connection
            except psycopg.Error:
                if not self._connection.closed:
                    raise
        # Nothing has been done yet, so a connection that died while it was idle costs no error.
        self._connection = psycopg.connect(make_conninfo(**_parameters(self._url)), autocommit=True)
        self._connection.execute(_SESSION_SETTINGS)
        self._connection.execute(self._begin_with, prepare=False)
        return self._connection

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Sql]:
        try:
            connection = self._begin()

            def execute(statement: str, values: tuple[object, ...]) -> psycopg.Cursor[Any]:
                return connection.execute(_with_placeholders(statement), values)

            sql = _PostgresSql(execute, self._replica)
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


def _check_database(sql: Sql, name: str) -> set[str] | None:
    """Refuse a database that we cannot use. Return the migrations that it has, or None if it has no tables yet."""
    tables = {row.tablename for row in sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")}
    if tables and "ctxcert_migrations" not in tables:
        raise ConfigError(f"{name} holds some other program's tables; give ctxcert a database of its own")
    [(encoding,)] = sql("SHOW server_encoding")
    [(version,)] = sql("SHOW server_version_num")
    if encoding != "UTF8" or int(version) < _OLDEST_SERVER:
        raise ConfigError(f"{name} must have the encoding UTF8, on PostgreSQL 14 or later")
    if not tables:
        return None
    applied = {row.name for row in sql("SELECT name FROM ctxcert_migrations")}
    unknown = sorted(applied - MIGRATIONS.keys())
    if unknown:
        raise ConfigError(f"{name} was written by a newer ctxcert (it has the migration {unknown[0]}); upgrade ctxcert")
    return applied


def _migrate(sql: Sql, applied: set[str] | None) -> None:
    """Apply the migrations that are missing."""
    if applied is None:
        sql("CREATE TABLE ctxcert_migrations (name TEXT PRIMARY KEY)")
        applied = set()
    for name, statements in MIGRATIONS.items():
        if name in applied:
            continue
        for statement in statements:
            sql(re.sub(r"\b(BLOB|INTEGER|TEXT)\b", lambda match: _TYPES[match.group()], statement))
        sql("INSERT INTO ctxcert_migrations VALUES (?)", name)


async def hear(url: str, replica: str, tell: Callable[[str], None], set_hearing: Callable[[bool], None]) -> None:
    """Pass on what the other replicas announce, and show them that this one is alive. Runs until cancelled."""
    logged_cause = ""
    while True:
        try:
            conninfo = make_conninfo(**_parameters(url))
            async with await psycopg.AsyncConnection.connect(conninfo, autocommit=True) as connection:
                await _execute_or_cut(connection, f"SET idle_session_timeout = '{_IDLE_TIMEOUT_S}s'; LISTEN {_CHANNEL}")
                await _execute_or_cut(connection, f"SELECT pg_advisory_lock_shared({_REPLICAS}, {replica})")
                set_hearing(True)
                logged_cause = ""
                await _relay(connection, replica, tell)
        except psycopg.Error as error:
            set_hearing(False)
            cause = _cause(error)
            if cause != logged_cause:
                log.warning("no link to the database", reason=cause)
                logged_cause = cause
            await asyncio.sleep(_RETRY_S)


async def _relay(connection: psycopg.AsyncConnection[Any], replica: str, tell: Callable[[str], None]) -> None:
    """Pass on the other replicas' announcements, and ping the server in between, until the connection fails."""
    while True:
        async for notice in connection.notifies(timeout=_PING_S):
            sender, _, subject = notice.payload.partition(" ")
            if sender != replica:
                tell(subject)
        await _execute_or_cut(connection, "SELECT 1")


async def _execute_or_cut(connection: psycopg.AsyncConnection[Any], statement: str) -> None:
    """Run a statement, and cut the connection if the answer is late.

    TCP notices neither a server that hangs nor a cut behind a pooler, and cancelling would wait for them too.
    """

    def cut() -> None:
        with contextlib.suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as wire:
            wire.shutdown(socket.SHUT_RDWR)

    timer = asyncio.get_running_loop().call_later(_PING_S, cut)
    try:
        await connection.execute(statement)
    finally:
        timer.cancel()
