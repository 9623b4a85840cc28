"""The service behind `ctxcert certify`: one job, with someone watching. A fleet's aggregator does not serve it."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import grpc

from ctxcert.v1.control_service_pb2 import CertifyRequest, Progress, Started
from ctxcert.v1.control_service_pb2_grpc import ControlServiceServicer
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert_aggregator.policy.profiles import problem_with
from ctxcert_aggregator.rpc.access import Context
from ctxcert_aggregator.scheduler.loop import Scheduler
from ctxcert_aggregator.scheduler.sessions import Sessions
from ctxcert_aggregator.store import jobs, ladders, runs
from ctxcert_aggregator.store.db.core import Refused, Store, StoreFailed

_POLL_S = 0.01


class Control(ControlServiceServicer):
    def __init__(self, store: Store, sessions: Sessions, scheduler: Scheduler) -> None:
        self._store = store
        self._sessions = sessions
        self._scheduler = scheduler

    async def Certify(self, request: CertifyRequest, context: Context) -> AsyncIterator[Progress]:
        if problem := problem_with(request.profile):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        if request.level not in (LEVEL_QUICK, LEVEL_FULL):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the level must be quick or full")
        job, events = "", asyncio.Queue[Progress | str]()
        try:
            # The agent first delivers what an interrupted certification left in its spool.
            while request.node not in self._sessions.ready() or await runs.open_run(self._store, request.node):
                await asyncio.sleep(_POLL_S)
            job, cell = await jobs.add_attended(self._store, request, datetime.now(UTC))
            self._scheduler.watchers[job] = events
            evidence = await ladders.evidence(self._store, job, datetime.now(UTC))
            yield Progress(started=Started(cell=cell, stored_samples=len(evidence.samples) if evidence else 0))
            self._scheduler.wake()
            while not isinstance(progress := await events.get(), str):
                yield progress
                if progress.HasField("record"):
                    return
            await context.abort(grpc.StatusCode.ABORTED, progress)
        except Refused as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
        except StoreFailed as error:
            await context.abort(grpc.StatusCode.ABORTED, str(error))
        finally:
            self._scheduler.watchers.pop(job, None)
            self._scheduler.wake()
