"""The `counters` table: named numbers, such as the last sequence number of a record."""

from ctxcert_aggregator.store.db.core import Sql


def next_number(sql: Sql, name: str) -> int:
    [row] = sql("UPDATE counters SET value = value + 1 WHERE name = ? RETURNING value", name)
    return int(row.value)


def read(sql: Sql, name: str) -> int:
    [row] = sql("SELECT value FROM counters WHERE name = ?", name)
    return int(row.value)


def write(sql: Sql, name: str, value: int) -> None:
    sql("UPDATE counters SET value = ? WHERE name = ?", value, name)


def raise_to(sql: Sql, name: str, least: int) -> None:
    """Set a counter to `least`, unless it is higher already."""
    sql("UPDATE counters SET value = ? WHERE name = ? AND value < ?", least, name, least)
