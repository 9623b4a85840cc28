"""Carrying one job through: ask the judge what is missing, have it measured, and issue the record."""

import asyncio
from collections.abc import AsyncGenerator
from datetime import UTC, datetime, timedelta

from ctxcert.errors import CannotMeasure
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.control_service_pb2 import CertifyRequest, Progress, Started
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_aggregator.judge.attempts import failed_in_a_row
from ctxcert_aggregator.judge.forecast import remaining_s
from ctxcert_aggregator.judge.ladder import climb_ladder
from ctxcert_aggregator.judge.plan import next_run, still_wanted
from ctxcert_aggregator.judge.record import issue_record
from ctxcert_aggregator.nodes import Assigned, Node
from ctxcert_aggregator.store.store import Store

# Long enough to resume a job or try other budgets; short enough that the host is still as it was.
EVIDENCE_REUSE = timedelta(hours=24)
_RETRY_PAUSE_S = 1


async def certify(store: Store, node: Node, cell: Cell, request: CertifyRequest) -> AsyncGenerator[Progress]:
    async with node.device:
        reuse = timedelta(0) if request.fresh else EVIDENCE_REUSE
        job = await store.open_job(request.node, cell, request.profile, request.level, datetime.now(UTC), reuse)
        evidence = await store.evidence(job)
        yield Progress(started=Started(cell=cell, stored_samples=len(evidence.samples)))
        while planned := next_run(evidence, ladder := climb_ladder(evidence)):
            await asyncio.sleep(_RETRY_PAUSE_S * failed_in_a_row(evidence))
            assigned = node.assign(await store.add_run(job, planned))
            try:
                yield Progress(run=assigned.run, remaining_s=remaining_s(evidence, ladder))
                async for progress in _follow(store, node, job, assigned):
                    yield progress
            finally:
                if assigned.run.id in node.assigned:  # the job was called off
                    node.stop(assigned.run)
            evidence = await store.evidence(job)
        data = await store.add_record(job, issue_record(evidence, request.node, datetime.now(UTC)))
        yield Progress(record=Record.FromString(data), remaining_s=0)


async def _follow(store: Store, node: Node, job: str, assigned: Assigned) -> AsyncGenerator[Progress]:
    while not isinstance(result := await assigned.results.get(), RunEnd):
        if result is None:
            raise CannotMeasure(f"the agent on {node.inventory.node} went away in mid-run")
        evidence = await store.evidence(job)
        ladder = climb_ladder(evidence)
        if not still_wanted(assigned.run, ladder):
            node.stop(assigned.run)
        yield Progress(sample=result, remaining_s=remaining_s(evidence, ladder))
