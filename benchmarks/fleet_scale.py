"""One aggregator, 1,000 agents over mutual TLS, and all of them connecting at once.

    python -m benchmarks.fleet_scale [--postgres]

The agents are the product's link and certificate cache, each with its own identity, connection and state directory,
in one process and with no backend behind them. The yardstick is the time that a bare server takes to answer the same
identities on new connections.
"""

import argparse
import asyncio
import contextlib
import shutil
import signal
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil

from benchmarks.fleet_echo import METHOD, echo_server
from benchmarks.fleet_seed import cell, seed
from ctxcert.system.connections import allow_many_connections
from ctxcert.system.service import configure_logs
from ctxcert.trust.identity import Identity
from ctxcert.v1.admin_service_pb2 import RevokeCertificateRequest
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, STATE_REVOKED
from ctxcert_agent.config import Settings
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.credentials import Credentials, begin_lineage
from ctxcert_agent.uplink.link import Link
from tests.support.fleet_processes import Fleet
from tests.support.postgres import Postgres


class Agent:
    def __init__(self, folder: Path, identity: Identity) -> None:
        folder.mkdir()
        identity.save(folder)
        begin_lineage(folder)
        reports = [BackendReport(name="backend", cells=[CellReport(cell=cell())])]
        self.credentials, self.held = Credentials(folder), AnswerCache(identity.name, folder, folder / "keys.pem")
        self.held.update_cells(reports)
        settings = Settings(folder, [], {})
        self.link = Link(identity.name, settings, Spool(folder), lambda: Inventory(backends=reports), self.held)

    async def run(self) -> None:
        await asyncio.gather(self.link.keep_connected(self.credentials), self.link.keep_reporting())

    async def state(self) -> int:
        return (await self.held.answers(""))[0].state


async def bare_storm(identities: list[Identity], address: str) -> float:
    channels, started = [identity.at([address]).channel() for identity in identities], time.monotonic()
    await asyncio.gather(*(each.unary_unary(METHOD)(b"", wait_for_ready=True, timeout=120) for each in channels))
    took_s = time.monotonic() - started
    await asyncio.gather(*(each.close() for each in channels))
    return took_s


async def until_all(fleet: Fleet, agents: list[Agent]) -> float:
    """Seconds until every agent has reported to the aggregator since now, and holds its certificate."""
    started, since_ms = time.monotonic(), int(datetime.now(UTC).timestamp() * 1000)
    count = f"SELECT count(*) FROM nodes WHERE connected = 1 AND seen_ms >= {since_ms}"
    async with asyncio.timeout(90):
        while fleet.rows(count) != [(len(agents),)] or {await each.state() for each in agents} != {STATE_CERTIFIED}:
            await asyncio.sleep(0.1)
    return time.monotonic() - started


async def measure(fleet: Fleet, identities: list[Identity], hold_s: float) -> None:
    with echo_server(fleet.aggregator.state) as (address, _):
        bare_s = await bare_storm(identities, address)
    agents = [Agent(fleet.folder / identity.name, identity) for identity in identities]
    fleet.start_aggregator()
    running = [asyncio.create_task(agent.run()) for agent in agents]
    try:
        storm_s = await until_all(fleet, agents)
        print(f"All {len(agents)} at once: {storm_s:.1f} s, {storm_s / bare_s:.1f} times the bare {bare_s:.1f} s")

        process, left = psutil.Process(fleet.aggregator.process.pid), fleet.aggregator.said("agent left")
        process.cpu_percent()
        await asyncio.sleep(hold_s)
        dropped, mebibytes = fleet.aggregator.said("agent left") - left, process.memory_info().rss / 2**20
        print(
            f"Held for {hold_s:.0f} s: {dropped} dropped, {process.cpu_percent():.1f}% of a core, {mebibytes:.0f} MiB"
        )
        assert not dropped

        fleet.aggregator.stop(signal.SIGKILL)
        fleet.aggregator.start()
        restart_s = await until_all(fleet, agents)
        print(f"After a kill and a restart: all back in {restart_s:.1f} s, {restart_s / bare_s:.1f} times the bare")

        started = time.monotonic()
        await asyncio.to_thread(fleet.call, "RevokeCertificate", RevokeCertificateRequest(sequence=1, reason="test"))
        async with asyncio.timeout(30):
            while await agents[0].state() != STATE_REVOKED:
                await asyncio.sleep(0.001)
        print(f"A revocation reached its agent within {(time.monotonic() - started) * 1000:.0f} ms")
        assert not fleet.aggregator.said("agent refused")
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--hold-s", type=float, default=65, help="longer than the agents' minute between reports")
    parser.add_argument("--postgres", action="store_true", help="needs initdb on PATH")
    given = parser.parse_args()
    allow_many_connections()
    configure_logs("error")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Postgres(shutil.which("initdb"))) if given.postgres else None
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        fleet = stack.enter_context(Fleet(folder, server and server.new_database()))
        identities = [identity for name, identity in seed(fleet, given.agents).items() if name != "reader"]
        asyncio.run(measure(fleet, identities, given.hold_s))


if __name__ == "__main__":
    main()
