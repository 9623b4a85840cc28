"""The real dashboard on a thread of its own, over a store that the test fills."""

import asyncio
import contextlib
import http.client
import json
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from ctxcert.facts import text_of
from ctxcert.v1.admin_service_pb2 import NODE_STATE_ACTIVE
from ctxcert.v1.agent_service_pb2 import BackendReport, Hello, Inventory
from ctxcert.v1.certificate_pb2 import STATUS_STALE, STATUS_SUPERSEDED, STATUS_VALID
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.run_pb2 import Run
from ctxcert.v1.sample_pb2 import Error
from ctxcert_aggregator.admin.authority import new_authority
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.rpc.admin import Admin
from ctxcert_aggregator.rpc.fleet_cas import open_cas
from ctxcert_aggregator.scheduler.sessions import Session, Sessions
from ctxcert_aggregator.store import jobs, stays
from ctxcert_aggregator.store.db.core import Store, insert, ms, new_id
from ctxcert_aggregator.web import server
from tests.support.network import free_port
from tests.support.simulated_records import HOSTILE, record
from tests.support.simulator import agentic

RUN_STARTED = datetime(2026, 12, 24, 18, 30, tzinfo=UTC)
_AUTHORITY = new_authority(datetime.now(UTC))  # one for all, so that two dashboards of one fleet say the same


def add_node(sql, name, silent=False, problem="", spooled=0, **labels):
    seen = datetime.now(UTC)
    if silent:
        seen -= timedelta(hours=3)
    backend = BackendReport(name="backend", problems=[Error(message=problem)] if problem else [])
    inventory = Inventory(backends=[backend], sent_at=seen, unacknowledged_samples=spooled).SerializeToString()
    told = {"hello": Hello(version="0.1.0", labels=labels).SerializeToString(), "inventory": inventory}
    insert(sql, "nodes", name=name, role=ROLE_AGENT, state=NODE_STATE_ACTIVE, seen_ms=ms(seen), **told)


def add_cell(sql, made):
    key = {"node": made.node, "cell_id": made.cell.id, "model": text_of(made.cell.facts, "model_name")}
    backend = text_of(made.cell.facts, "backend")
    insert(sql, "cells", **key, backend=backend, cell=made.cell.SerializeToString(), needs_window=0, outage="")


def add_record(sql, made, status=STATUS_VALID, reason="", with_cell=True):
    """Store a record, as a measurement of its own."""
    made.sequence = sql("SELECT coalesce(max(sequence), 0) + 1 AS next FROM records")[0].next
    key = {"node": made.node, "cell_id": made.cell.id}
    series = new_id()
    expires = made.expires_at.ToMilliseconds()
    insert(sql, "series", id=series, **key, backend_instance="", workload="", opened_ms=0)
    columns = {name: getattr(made, name) for name in ("sequence", "level", "certified_context", "provisional_context")}
    columns |= {"issued_ms": made.issued_at.ToMilliseconds(), "expires_ms": expires, "measuring_ms": 0}
    columns |= {"renew_ms": expires - 15 * 86_400_000, "latest": int(status != STATUS_SUPERSEDED), "status": status}
    columns |= {"model": text_of(made.cell.facts, "model_name"), "profile_name": made.latency_tier}
    insert(sql, "records", series_id=series, **key, **columns, status_reason=reason, record=made.SerializeToString())
    if with_cell and status != STATUS_SUPERSEDED:
        add_cell(sql, made)


def troubled_fleet(sql):
    """Store one node for each kind of trouble, named after it."""
    for name in ("healthy", "expired", "expiring", "provisional", "stale", "downgraded", "running", "hopeless"):
        add_node(sql, name, rack="a" if name == "healthy" else "b")
    add_record(sql, record("healthy"))
    add_record(sql, record("expired", age_days=31))
    add_record(sql, record("expiring", age_days=26))
    add_record(sql, record("provisional", level=LEVEL_QUICK))
    add_record(sql, record("stale"), STATUS_STALE, "the cell changed: driver_version", with_cell=False)
    add_cell(sql, record("stale", driver_version="2"))
    add_record(sql, record("downgraded", age_days=16), STATUS_SUPERSEDED, "replaced by 7")
    add_record(sql, record("downgraded", slowness=2.2))
    add_record(sql, record("hopeless", model="giant-70b", slowness=50))
    add_cell(sql, record("running"))
    add_node(sql, "silent", silent=True, spooled=40)
    add_node(sql, "hostile", problem=HOSTILE, note=HOSTILE)
    add_record(sql, record("hostile", model=HOSTILE))
    add_record(sql, record("hostile", model=f"{HOSTILE}2"), STATUS_STALE, HOSTILE)


def large_fleet(sql):
    for number in range(1, 1001):
        add_node(sql, f"gpu-{number}", rack=f"r{number % 25}")
        add_record(sql, record(f"gpu-{number}", level=LEVEL_QUICK if number == 777 else LEVEL_FULL))


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Dashboard(contextlib.AbstractContextManager):
    def __init__(self, folder, fill=lambda sql: None, database=None, **settings):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/"
        self._config = AggregatorConfig(address="127.0.0.1", dashboard={"port": self.port} | settings)
        self._loop = asyncio.new_event_loop()
        self._stack = contextlib.AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.call(self._start(database or folder / "ctxcert.db", fill))

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self, location, fill):
        self.store = await self._stack.enter_async_context(Store(location))
        sessions = Sessions()
        await self.store.transact(fill)
        await self.store.transact(lambda sql: stays.trace_old(sql, datetime.now(UTC)))
        await open_cas(self.store, sessions, _AUTHORITY)
        profile = {"name": "agentic", "profile": agentic().SerializeToString()}
        await self.store.transact(lambda sql: insert(sql, "profiles", **profile))
        await jobs.queue_due(self.store, LEVEL_FULL, datetime.now(UTC))
        await self.store.transact(_lease)
        for name in ("healthy", "running", "downgraded", "hostile"):
            sessions[name] = Session("process", "")
            sessions[name].reported.set()
        nodes = Admin(self.store, sessions, None, self._config, None).nodes
        self._task = asyncio.create_task(server.run(self._config, self.store, nodes))
        await asyncio.sleep(0)  # it binds before it first waits

    async def _stop(self):
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        await self._stack.aclose()

    def __exit__(self, *_):
        self.call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def get(self, path, method="GET", **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            answer = connection.getresponse()
            return Answer(answer.status, answer.headers, answer.read().decode())

    def cells(self, query=""):
        return {node["name"]: node["cells"] for node in self.get(f"/api/fleet{query}").json["nodes"]}


def _lease(sql):
    for job in sql("SELECT id FROM jobs WHERE node = 'running'"):
        run = {"run": Run(tier_tokens=8192).SerializeToString(), "result_class": 1, "position": 0}
        run |= {"leased_ms": ms(RUN_STARTED), "lease_ends_ms": 2**60}
        insert(
            sql, "runs", id="run", node="running", job_id=job.id, series_id=sql("SELECT id FROM series")[0].id, **run
        )
