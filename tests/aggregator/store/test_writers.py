"""Each table is written by one module."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

from ctxcert_aggregator import store
from ctxcert_aggregator.store.db.schema import TABLES

WRITERS = {table: f"{table}.py" for table in TABLES} | {"signing_keys": "keys.py", "profiles": "policy.py"}
COMPUTED = "(a computed name)"
# It also matches a statement that stops before its table, as the first part of an f-string does.
WRITE = re.compile(r"\b(?:INSERT(?: OR \w+)? INTO|REPLACE INTO|(?<!DO )UPDATE|DELETE FROM)\s+(\w*)")


def tables_written(source):
    """Return the tables that the source writes, by its own SQL or by calls of `insert` and `update`."""
    tables = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            tables.update(table or COMPUTED for table in WRITE.findall(node.value))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("insert", "update"):
            table = node.args[1]
            tables.add(table.value if isinstance(table, ast.Constant) else COMPUTED)
    return tables


def test_each_table_has_one_writer():
    writers = defaultdict(set)
    for module in Path(store.__file__).parent.glob("*.py"):  # not db/, which has the helpers and the migrations
        if module.name != "copying.py":  # which copies whole tables
            for table in tables_written(module.read_text()):
                writers[table].add(module.name)

    assert writers == {table: {module} for table, module in WRITERS.items()}


@pytest.mark.parametrize(
    ("source", "tables"),
    [
        ('sql(f"DELETE FROM jobs WHERE {where}")', {"jobs"}),
        ('sql("INSERT INTO nodes VALUES (?) ON CONFLICT DO UPDATE SET name = 1")', {"nodes"}),
        ('update(sql, "runs", key, void=1)', {"runs"}),
        ('sql(f"UPDATE {table} SET void = 1")', {COMPUTED}),
        ("insert(sql, table, id=1)", {COMPUTED}),
        ('sql("SELECT * FROM jobs")', set()),
    ],
)
def test_the_scan_sees_each_way_of_writing(source, tables):
    assert tables_written(source) == tables
