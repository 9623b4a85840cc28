"""`recertify --all --dry-run` and commands about one node, by the size and age of the fleet, against release 0.2.0.

    python -m benchmarks.previews

Each node has five models. A year's history is 24 more records of each, with another cell for every second one; at
1,000 nodes that takes 3 GiB of disk. The times are of the call to the aggregator, without the command's start.
"""

import argparse
import contextlib
import itertools
import sqlite3
import statistics
import time
from collections.abc import Callable

import grpc

from benchmarks.fleet_versions import RELEASE, TODAY, VersionedFleet, fleet_of
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert.v1.certificate_pb2 import STATUS_STALE, STATUS_SUPERSEDED

_MODELS = 5
_RECORDS_IN_A_YEAR = 24
_RENEWAL_MS = 15 * 86_400_000
_ROUNDS = 15
_ENOUGH_S = 5  # no further round of a command is begun after this
_DRY_RUN = "recertify --all --dry-run"


def _copy_rows(db: sqlite3.Connection, table: str, **changes: str) -> None:
    """Add a copy of the table's seeded rows, with these expressions in place of some columns."""
    columns = [name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", (table,))]
    values = ", ".join(changes.get(column, column) for column in columns)
    db.execute(f"INSERT INTO {table} SELECT {values} FROM seeded_{table}")


def multiply(fleet: VersionedFleet, nodes: int, history: int) -> None:
    """Turn each node's one cell and record into five cells with their history. Only the columns differ."""
    with contextlib.closing(sqlite3.connect(fleet.location)) as db, db:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("PRAGMA synchronous = OFF")
        for table in ("cells", "records", "series"):
            db.execute(f"CREATE TEMP TABLE seeded_{table} AS SELECT * FROM {table}")
        for table in {"cells", "records", "series", "borrowings"} & _tables(db):
            db.execute(f"DELETE FROM {table}")
        for model in range(_MODELS):
            _copy_rows(db, "cells", cell_id=f"cell_id || '-{model}-0'", model=f"model || {model}")
        copies = itertools.product(range(history, -1, -1), range(_MODELS))
        for number, (age, model) in enumerate(copies):
            _add_records(db, model, age, first_sequence=number * nodes)
        db.execute("UPDATE counters SET value = (SELECT max(sequence) FROM records) WHERE name = 'record'")


def _tables(db: sqlite3.Connection) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM sqlite_schema")}


def _add_records(db: sqlite3.Connection, model: int, age: int, first_sequence: int) -> None:
    """Give every node the record of a model that is `age` renewals old."""
    cell_id = f"cell_id || '-{model}-{age // 2}'"
    changes = {name: f"{name} - {age * _RENEWAL_MS}" for name in ("issued_ms", "renew_ms", "expires_ms")}
    if age % 2:
        changes |= {"latest": "0", "status": str(STATUS_SUPERSEDED)}
    elif age:
        changes |= {"status": str(STATUS_STALE)}
    _copy_rows(db, "series", id=f"id || '-{model}-{age}'", cell_id=cell_id)
    _copy_rows(
        db,
        "records",
        sequence=f"sequence + {first_sequence}",
        series_id=f"series_id || '-{model}-{age}'",
        cell_id=cell_id,
        model=f"model || {model}",
        measuring_ms="3600000",
        **changes,
    )


def _median_s(call: Callable[[], None]) -> float:
    times_s: list[float] = []
    while len(times_s) < _ROUNDS and sum(times_s) < _ENOUGH_S:
        started = time.perf_counter()
        call()
        times_s.append(time.perf_counter() - started)
    return statistics.median(times_s)


def time_commands(admin: AdminServiceStub, nodes: int) -> dict[str, float]:
    def dry_run() -> None:
        cells = admin.Recertify(pb.RecertifyRequest(dry_run=True)).cells
        assert [cell.estimate_s for cell in cells] == [3600] * (nodes * _MODELS)

    def certs_list() -> None:
        listed = admin.ListCertificates(pb.ListCertificatesRequest(selector={"nodes": ["n0"]}))
        assert len(listed.certificates) == _MODELS

    def pause() -> None:
        assert admin.SetNodeState(pb.SetNodeStateRequest(name="n0", state=pb.NODE_STATE_PAUSED)).cells == _MODELS

    return {_DRY_RUN: _median_s(dry_run), "certs list --node": _median_s(certs_list), "nodes pause": _median_s(pause)}


def measure(version: str, nodes: int, history: int) -> float:
    """Print the times on one fleet, and return that of the dry run."""
    with fleet_of(version) as fleet:
        fleet.seed(nodes, max_runs=10)
        multiply(fleet, nodes, history)
        fleet.start_aggregator()
        with grpc.insecure_channel(f"unix:{fleet.aggregator.state}/admin.sock") as channel:
            times_s = time_commands(AdminServiceStub(channel), nodes)
    figures = ", ".join(f"{command} {took_s * 1000:.1f} ms" for command, took_s in times_s.items())
    print(f"{version}, {nodes} nodes, {history + 1} records a model: {figures}", flush=True)
    return times_s[_DRY_RUN]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="the small fleet has a tenth of them")
    nodes = parser.parse_args().nodes
    small_s = measure(TODAY, nodes // 10, 0)
    large_s = measure(TODAY, nodes, 0)
    old_s = measure(TODAY, nodes, _RECORDS_IN_A_YEAR)
    released_small_s = measure(RELEASE, nodes // 10, 0)
    released_large_s = measure(RELEASE, nodes, 0)
    released_ratio = released_large_s / released_small_s
    print(f"Ten times the nodes: {large_s / small_s:.1f} times as long (goal: 12); {released_ratio:.1f} in {RELEASE}.")
    print(f"A year's history: {old_s / large_s:.2f} times as long (goal: 1.5).")


if __name__ == "__main__":
    main()
