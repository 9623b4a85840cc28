"""The store in a SQLite file, for one aggregator."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from sqlite_utils import Database, Migrations

from ctxcert.errors import ConfigError
from ctxcert.system.state import check_disk
from ctxcert_aggregator.store.db.schema import MIGRATIONS
from ctxcert_aggregator.store.db.sql import Sql, StoreFailed

_LOCK_TIMEOUT_S = 30
_PASSING_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_BUSY")  # each is also the start of its extended codes
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class SqliteConnection:
    def __init__(self, path: Path, replica: str, *, writes: bool) -> None:
        self._path = path
        self._replica = replica
        if writes:
            self._connection = open_database(path).conn
            # A deferred transaction would fail at its first write if a backup had written since its first read.
            self._begin = "BEGIN IMMEDIATE"
        else:
            self._connection = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)
            self._connection.execute("PRAGMA query_only = ON")
            self._begin = "BEGIN"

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


def _migration_set() -> Migrations:
    """Return the schema's migrations in the form that sqlite-utils applies."""
    migrations = Migrations("ctxcert")

    def register(name: str, statements: tuple[str, ...]) -> None:
        @migrations(name=name)
        def migrate(db: Database) -> None:
            for statement in statements:
                db.execute(statement)

    for name, statements in MIGRATIONS.items():
        register(name, statements)
    return migrations


_MIGRATION_SET = _migration_set()


def open_database(path: Path) -> Database:
    """Open or create the store for writing, and bring its schema up to date."""
    try:
        db = Database(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S), execute_plugins=False)
    except sqlite3.Error as error:
        check_disk(path)
        raise ConfigError(f"cannot open the store {path}: {error}") from None
    try:
        _check_schema_is_ours(db, path)
        db.enable_wal()
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA synchronous = FULL")  # an acknowledged sample survives a power cut
        _MIGRATION_SET.apply(db)
    except ConfigError:
        db.close()
        raise
    except sqlite3.Error as error:
        db.close()
        problem = f"cannot use the store {path}: {error}"
        if error.sqlite_errorname.startswith(_DAMAGE):
            fix = "move it away, and restore a backup if it is a fleet's; or pass another --state-dir"
            raise ConfigError(problem, fix) from None
        check_disk(path)
        if error.sqlite_errorname.startswith(_PASSING_ERRORS):
            raise StoreFailed(problem, "check its disk, and what else uses it") from None
        raise ConfigError(problem, "check its owner and its mode") from None
    return db


def _check_schema_is_ours(db: Database, path: Path) -> None:
    """Refuse the database of another program, or of a newer release.

    sqlite-utils ignores migrations that it does not know, and we would then write in an older format.
    """
    tables = db.table_names()
    if not tables:
        return
    if _MIGRATION_SET.migrations_table not in tables:
        raise ConfigError(f"{path} is some other program's database; pass another --state-dir")
    unknown = [migration.name for migration in _MIGRATION_SET.applied(db) if migration.name not in MIGRATIONS]
    if unknown:
        raise ConfigError(f"{path} was written by a newer ctxcert (it has the migration {unknown[0]}); upgrade ctxcert")
