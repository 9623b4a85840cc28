"""A fleet that is already certified, written straight into a store, for the benchmarks of the aggregator."""

import asyncio
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from ctxcert import facts
from ctxcert.trust.identity import Identity, key_pem, new_key
from ctxcert.v1.admin_service_pb2 import NODE_STATE_ACTIVE
from ctxcert.v1.agent_service_pb2 import Hello
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT, ROLE_READER
from ctxcert_agent.uplink.credentials import machine_digest
from ctxcert_aggregator.admin import state_dir
from ctxcert_aggregator.admin.authority import load_authority
from ctxcert_aggregator.judge.record.issue import issue_record
from ctxcert_aggregator.store import records
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Sql, Store, insert, ms, new_id
from tests.support import simulator
from tests.support.fleet_processes import Fleet

DIGEST = "sha256:" + "ab" * 32
_RENEWAL = timedelta(days=15)
_EVIDENCE = simulator.measure(simulator.Model(), simulator.agentic())  # six tiers, at level full


def cell(driver: int = 0) -> Cell:
    made = simulator.known_cell(model_digest=DIGEST, driver_version=str(driver))
    for name, fact in facts.known(FACT_SOURCE_BACKEND, backend="modeld", model_name="model").items():
        made.facts[name].CopyFrom(fact)
    made.id = facts.cell_id(made)
    return made


def seed(fleet: Fleet, nodes: int, history: int = 0, samples: int = 0) -> dict[str, Identity]:
    """Nodes n0, n1 and so on, and a reader. Each node has `history` earlier records, with a new driver every second."""
    config = f'address = "127.0.0.1:{fleet.port}"\njoin_port = {fleet.join_port}\n'
    config += f'database = "{fleet.database}"\n' if fleet.database else ""
    fleet.aggregator.config.write_text(config + "[dashboard]\nenabled = false\n")
    roles = {f"n{number}": ROLE_AGENT for number in range(nodes)} | {"reader": ROLE_READER}
    asyncio.run(_fill(fleet.aggregator.state, fleet.database, roles, history, samples))
    authority, now, identities = load_authority(fleet.aggregator.state), datetime.now(UTC), {}
    for name in roles:
        certificate = authority.client_identity((key := new_key()).public_key(), name, "1", now, timedelta(days=90))
        identities[name] = Identity(f"127.0.0.1:{fleet.port}", authority.pem, key_pem(key) + certificate.encode())
    return identities


async def _fill(folder: Path, database: str | None, roles: dict[str, int], history: int, samples: int) -> None:
    now = datetime.now(UTC)
    await state_dir.initialise(folder, Act(now), database)
    secret, record = load_authority(folder).secret, issue_record(_EVIDENCE, "", now)
    record.provenance.sample_ids[:] = [f"{new_id()}/{n % 20}" for n in range(len(_EVIDENCE.samples))]
    sample = _EVIDENCE.samples[0].SerializeToString()

    def add_node(sql: Sql, name: str, role: int) -> None:
        hello = Hello(node=name, check_interval_s=60, machine=machine_digest()).SerializeToString()
        insert(sql, "nodes", name=name, role=role, state=NODE_STATE_ACTIVE, enrolment="1", hello=hello)
        if role == ROLE_AGENT:
            offered = {"backend": "backend", "model": "model", "needs_window": 0, "outage": ""}
            insert(sql, "cells", node=name, cell_id=cell().id, cell=cell().SerializeToString(), **offered)

    def add_round(sql: Sql, age: int) -> None:
        then = now - age * _RENEWAL
        record.cell.CopyFrom(cell(age // 2))
        record.issued_at.FromDatetime(then)
        record.expires_at.FromDatetime(then + 2 * _RENEWAL)
        records.end(sql, STATUS_STALE, "the cell changed", Act(then), "cell_id <> ?", record.cell.id)
        for record.node in (name for name, role in roles.items() if role == ROLE_AGENT):
            series, key = new_id(), {"node": record.node, "cell_id": record.cell.id}
            insert(sql, "series", id=series, **key, backend_instance="", workload="", opened_ms=ms(then))
            records.add(sql, records.NewRecord(record), series, secret, then)
            for position in range(samples // 20):
                times = {"leased_ms": ms(then), "lease_ends_ms": ms(then), "result_class": 1, "run": b"", "ending": b""}
                insert(
                    sql, "runs", id=(run := new_id()), node=record.node, series_id=series, position=position, **times
                )
                rows = [value for index in range(20) for value in (run, index, sample)]
                sql(f"INSERT INTO samples VALUES {', '.join(['(?, ?, ?)'] * 20)}", *rows)

    async with Store(database or folder / "ctxcert.db") as store:
        await store.transact(lambda sql: [add_node(sql, name, role) for name, role in roles.items()])
        for age in range(history, -1, -1):
            await store.transact(lambda sql, age=age: add_round(sql, age))
