"""Revisions: every change to what readers are told takes the next number, in its own transaction."""

from ctxcert_aggregator.store.db.core import EVERY_NODE, Sql, next_number


def touch(sql: Sql, node: str) -> int:
    revision = next_number(sql, "revision")
    sql("UPDATE nodes SET revision = ? WHERE name = ?", revision, node)
    sql.announce(node)
    return revision


def touch_all(sql: Sql) -> None:
    sql("UPDATE nodes SET revision = ?", next_number(sql, "revision"))
    sql.announce(EVERY_NODE)
