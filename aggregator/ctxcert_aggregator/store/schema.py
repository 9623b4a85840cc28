"""Opening a SQLite store and bringing its schema up to date."""

import sqlite3
from pathlib import Path

from sqlite_utils import Database, Migrations

from ctxcert.errors import ConfigError

# Released migrations never change; a new one goes at the end.
migrations = Migrations("ctxcert")


@migrations()
def create_tables(db: Database) -> None:
    for statement in (
        # The samples that may be judged together: one workload on one life of one cell.
        """CREATE TABLE series (
            id TEXT PRIMARY KEY,
            node TEXT NOT NULL,
            cell_id TEXT NOT NULL,
            backend_instance TEXT NOT NULL,
            workload TEXT NOT NULL,
            opened_ms BIGINT NOT NULL
        )""",
        "CREATE INDEX series_by_cell ON series (node, cell_id, opened_ms)",
        # One request to certify.
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY,
            series_id TEXT NOT NULL REFERENCES series (id),
            cell BLOB NOT NULL,
            profile BLOB NOT NULL,
            level INTEGER NOT NULL,
            opened_ms BIGINT NOT NULL
        )""",
        """CREATE TABLE runs (
            id TEXT PRIMARY KEY,
            job_id TEXT NOT NULL REFERENCES jobs (id),
            series_id TEXT NOT NULL REFERENCES series (id),
            position INTEGER NOT NULL,
            run BLOB NOT NULL,
            ending BLOB,
            void INTEGER NOT NULL DEFAULT 0,
            UNIQUE (series_id, position)
        )""",
        """CREATE TABLE samples (
            run_id TEXT NOT NULL REFERENCES runs (id),
            position INTEGER NOT NULL,
            sample BLOB NOT NULL,
            PRIMARY KEY (run_id, position)
        )""",
        """CREATE TABLE records (
            sequence BIGINT PRIMARY KEY,
            job_id TEXT NOT NULL REFERENCES jobs (id),
            node TEXT NOT NULL,
            cell_id TEXT NOT NULL,
            profile TEXT NOT NULL,
            record BLOB NOT NULL
        )""",
        "CREATE INDEX records_by_cell ON records (node, cell_id, profile, sequence)",
        "CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL)",
        "INSERT INTO counters VALUES ('record', 0)",
    ):
        db.execute(statement)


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
    ours = {migration.name for migration in migrations._migrations}
    if tables and (unknown := [past.name for past in migrations.applied(db) if past.name not in ours]):
        raise ConfigError(f"{path} was written by a newer ctxcert (it has the migration {unknown[0]}); upgrade ctxcert")
