"""Copying a whole store, between SQLite and PostgreSQL in either direction."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctxcert.errors import ConfigError
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import Sql, StoreFailed, connect
from ctxcert_aggregator.store.db.schema import TABLES
from ctxcert_aggregator.store.db.sql import storable

_ROWS_AT_ONCE = 200


def copy_store(source: Path | str, target: Path | str, moving: Act | None = None) -> dict[str, int]:
    """All or nothing, and read back before it is committed. Gives the number of rows in each table."""
    if isinstance(source, Path):
        connect(source, writes=True).close()  # which migrates it
    with (
        contextlib.closing(connect(source, writes=False)) as reading,
        contextlib.closing(connect(target, writes=True)) as writing,
        reading.transaction() as old,
        writing.transaction() as new,
    ):
        if any(new(f"SELECT 1 FROM {table} LIMIT 1") for table in TABLES if table != "counters"):
            raise ConfigError("the database holds a fleet already; name an empty one")
        new("DELETE FROM counters")
        counts = {table: _copy_table(old, new, table) for table in TABLES}
        if moving:
            note(new, moving, "aggregator.move_store")
    return counts


def _copy_table(old: Sql, new: Sql, table: str) -> int:
    columns = ", ".join(first[0]._fields) if (first := old(f"SELECT * FROM {table} LIMIT 1")) else "*"
    count = 0
    for rows in _pages(old, table, columns):
        slots = ", ".join([f"({', '.join('?' * len(rows[0]))})"] * len(rows))
        new(f"INSERT INTO {table} ({columns}) VALUES {slots}", *itertools.chain(*rows))
        count += len(rows)
    for was, became in itertools.zip_longest(_pages(old, table, columns), _pages(new, table, columns), fillvalue=()):
        if [tuple(map(storable, row)) for row in was] != [tuple(map(storable, row)) for row in became]:
            raise StoreFailed(f"the copy of the table {table} differs from the original, so nothing was changed")
    return count


def _pages(sql: Sql, table: str, columns: str) -> Iterator[list[Any]]:
    key, after = TABLES[table], list[object]()
    while True:
        where = f"WHERE ({key}) > ({', '.join('?' * len(after))})" if after else ""
        rows = sql(f"SELECT {columns} FROM {table} {where} ORDER BY {key} LIMIT {_ROWS_AT_ONCE}", *after)
        if not rows:
            return
        yield rows
        after = [getattr(rows[-1], column) for column in key.split(", ")]
