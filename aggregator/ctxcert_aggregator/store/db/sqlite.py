"""The store in a SQLite file, for one aggregator."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from sqlite_utils import Database, Migrations

from ctxcert.errors import ConfigError
from ctxcert_aggregator.store.db.schema import MIGRATIONS
from ctxcert_aggregator.store.db.sql import Sql, StoreFailed


class SqliteConnection:
    def __init__(self, path: Path, replica: str, *, writes: bool) -> None:
        self._path, self._replica = path, replica
        self._connection = open_database(path).conn if writes else sqlite3.connect(path, timeout=30)
        self._connection.execute(f"PRAGMA query_only = {not writes}")
        # A deferred one would fail at its first write if a backup had written since its first read.
        self._begin = "BEGIN IMMEDIATE" if writes else "BEGIN"

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Sql]:
        try:
            with self._connection:
                self._connection.execute(self._begin)
                yield Sql(self._connection.execute, self._replica)
        except sqlite3.Error as error:
            raise StoreFailed(f"the store {self._path} failed: {error}") from None

    def close(self) -> None:
        self._connection.close()


def _migrations() -> Migrations:
    def register(name: str, statements: tuple[str, ...]) -> None:
        @migrations(name=name)
        def migrate(db: Database) -> None:
            for statement in statements:
                db.execute(statement)

    migrations = Migrations("ctxcert")
    for name, statements in MIGRATIONS.items():
        register(name, statements)
    return migrations


migrations = _migrations()


def open_database(path: Path) -> Database:
    try:
        db = Database(sqlite3.connect(path, timeout=30), execute_plugins=False)
    except sqlite3.Error as error:
        raise ConfigError(f"cannot open the store {path}: {error}") from None
    try:
        _refuse_foreign(db, path)
        db.enable_wal()
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA synchronous = FULL")  # an acknowledged sample survives a power cut
        migrations.apply(db)
    except (sqlite3.Error, ConfigError) as error:
        db.close()
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"cannot use the store {path}: {error}; move it away or pass another --state-dir") from None
    return db


def _refuse_foreign(db: Database, path: Path) -> None:
    """sqlite-utils ignores migrations that it does not know, and we would then write in an older format."""
    tables = set(db.table_names())
    if tables and migrations.migrations_table not in tables:
        raise ConfigError(f"{path} is some other program's database; pass another --state-dir")
    if tables and (unknown := [past.name for past in migrations.applied(db) if past.name not in MIGRATIONS]):
        raise ConfigError(f"{path} was written by a newer ctxcert (it has the migration {unknown[0]}); upgrade ctxcert")
