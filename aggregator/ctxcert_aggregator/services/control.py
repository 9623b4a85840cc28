"""The service that operators call."""

import contextlib
from collections.abc import AsyncIterator

import grpc

from ctxcert.errors import CannotMeasure
from ctxcert.v1.control_service_pb2 import CertifyRequest, Progress
from ctxcert.v1.control_service_pb2_grpc import ControlServiceServicer
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert_aggregator import scheduler
from ctxcert_aggregator.judge.policy import problem_with
from ctxcert_aggregator.nodes import Nodes
from ctxcert_aggregator.store.store import Store


class Control(ControlServiceServicer):
    def __init__(self, store: Store, nodes: Nodes) -> None:
        self._store = store
        self._nodes = nodes

    async def Certify(
        self, request: CertifyRequest, context: grpc.aio.ServicerContext[CertifyRequest, Progress]
    ) -> AsyncIterator[Progress]:
        if problem := problem_with(request.profile):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        if request.level not in (LEVEL_QUICK, LEVEL_FULL):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the level must be quick or full")
        node = await self._nodes.wait_for(request.node)
        cells = [cell for cell in node.inventory.cells if request.cell_id in ("", cell.id)]
        if len(cells) != 1:
            problems = "; ".join(problem.message for problem in node.inventory.problems)
            count = f"{request.node} has {len(cells)} matching cells"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problems if problems and not cells else count)
        try:
            async with contextlib.aclosing(scheduler.certify(self._store, node, cells[0], request)) as events:
                async for progress in events:
                    yield progress
        except CannotMeasure as error:
            await context.abort(grpc.StatusCode.ABORTED, str(error))
