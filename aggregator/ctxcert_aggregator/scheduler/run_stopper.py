"""Stopping a fleet's confirming run once it has decided its tier. No acknowledgement waits for this."""

import asyncio
from datetime import UTC, datetime
from typing import NamedTuple

import structlog

from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Run
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.climb.plan import still_wanted
from ctxcert_aggregator.scheduler.lookout import Lookout
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import ladders, runs
from ctxcert_aggregator.store.db.core import Store

log = structlog.get_logger()


class _KnownRun(NamedTuple):
    id: str
    lookout: Lookout | None  # None for a run that is left to end by itself


class RunStopper:
    def __init__(self, store: Store, sessions: Sessions) -> None:
        self._store = store
        self._sessions = sessions
        self._known: dict[str, _KnownRun] = {}  # by node
        self._due: asyncio.Queue[str] = asyncio.Queue()  # the nodes whose jobs are to be judged
        self._queued: set[str] = set()

    def expect(self, node: str, run: Run, lookout: Lookout | None) -> None:
        """Note a node's run, and what to look out for in its samples. Only a confirming run is ever stopped."""
        self._known[node] = _KnownRun(run.id, lookout if run.stage == STAGE_CONFIRM else None)

    def took_sample(self, node: str, sample: Sample) -> None:
        """Have the node's job judged if the sample calls for that, or if another process leased its run."""
        known = self._known.get(node)
        if known is None or known.id != sample.run_id:
            self._queue(node)
            return
        if known.lookout and known.lookout.wants_judging(sample):
            self._queue(node)

    def _queue(self, node: str) -> None:
        if node not in self._queued:
            self._queued.add(node)
            self._due.put_nowait(node)

    async def run(self) -> None:
        """Judge the jobs that are due, one at a time, until cancelled."""
        while True:
            node = await self._due.get()
            self._queued.remove(node)
            try:
                await self._stop_if_decided(node)
            except Exception as error:  # the run goes on, and the scheduler deals with the error when it has ended
                log.error("a run could not be judged before its end", node=node, error=repr(error))

    async def _stop_if_decided(self, node: str) -> None:
        current = await runs.current(self._store, node)
        if current is None:
            return
        run = current.run
        if current.job_id is None or run.stage != STAGE_CONFIRM:
            self.expect(node, run, None)
            return
        evidence = await ladders.evidence(self._store, current.job_id, datetime.now(UTC))
        if evidence is None:
            return
        self.expect(node, run, Lookout(evidence, run.tier_tokens))
        ladder = await asyncio.to_thread(climb_ladder, evidence)
        if not still_wanted(run, ladder) and node in self._sessions:
            self._sessions[node].stop(run.id)
