"""Reads and a scheduler pass on two stores, one with ten times the history of the other.

    python -m benchmarks.history [--postgres]

Every earlier record comes with its series, runs, samples and audit entries, none of them pruned. Reads go to the
store, past the cache that would hide any difference.
"""

import argparse
import asyncio
import contextlib
import itertools
import shutil
import statistics
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.fleet_seed import seed
from ctxcert.v1.admin_service_pb2 import ListCertificatesRequest
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED
from ctxcert_aggregator.config.file import Rules
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import listings, published
from ctxcert_aggregator.store.db.core import Store
from tests.support.fleet_processes import Fleet
from tests.support.postgres import Postgres

_RECORDS = (4, 40)  # of each node


async def measure(locations: list[Path | str], nodes: int) -> None:
    async def reads(store: Store) -> None:
        for number in range(nodes):
            answers = await published.answers(store, f"n{number}", datetime.now(UTC))
            assert answers[0].state == STATE_CERTIFIED

    async def scheduler_pass(store: Store) -> None:
        await Scheduler(store, Sessions(), Rules(), b"").take_pass()

    async def certs_list(store: Store) -> None:
        assert len(await listings.certificates(store, ListCertificatesRequest(), datetime.now(UTC))) == nodes

    async with Store(locations[0]) as small, Store(locations[1]) as large:
        for work, rounds in ((reads, 9), (scheduler_pass, 99), (certs_list, 9)):
            times = {small: [], large: []}
            for _, store in itertools.product(range(rounds), times):
                started = time.perf_counter()
                await work(store)
                times[store].append((time.perf_counter() - started) * 1000)
            before, after = map(statistics.median, times.values())
            print(f"{work.__name__:15} {before:7.1f} ms  {after:7.1f} ms  ratio {after / before:.2f} (goal: 1.5)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=200)
    parser.add_argument("--postgres", action="store_true", help="needs initdb on PATH")
    given = parser.parse_args()
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Postgres(shutil.which("initdb"))) if given.postgres else None
        locations = []
        for records in _RECORDS:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            fleet = Fleet(folder, server and server.new_database())
            seed(fleet, given.nodes, history=records - 1, samples=60)
            if server:
                fleet.rows("ANALYZE")  # as autovacuum would have by then
            locations.append(fleet.database or fleet.aggregator.state / "ctxcert.db")
        print(f"{given.nodes} nodes, with {' and '.join(map(str, _RECORDS))} records each")
        asyncio.run(measure(locations, given.nodes))


if __name__ == "__main__":
    main()
