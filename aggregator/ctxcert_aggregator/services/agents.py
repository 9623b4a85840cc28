"""The service that agents dial."""

import asyncio
import math
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import Message

from ctxcert.errors import CannotMeasure
from ctxcert.v1.agent_service_pb2 import Ack, AgentMessage, AggregatorMessage
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceServicer
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.nodes import Assigned, Node, Nodes
from ctxcert_aggregator.store.store import Store

Context = grpc.aio.ServicerContext[AgentMessage, AggregatorMessage]


class Refused(Exception):
    pass


class Agents(AgentServiceServicer):
    def __init__(self, store: Store, nodes: Nodes) -> None:
        self._store = store
        self._nodes = nodes

    async def Work(self, request_iterator: AsyncIterator[AgentMessage], context: Context) -> None:  # type: ignore[override]
        messages = aiter(request_iterator)
        inventory = (await anext(messages, AgentMessage())).inventory
        if not inventory.node:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the first message must be a node's inventory")
        if inventory.node in self._nodes:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, f"{inventory.node} is already connected")
        node = self._nodes.join(inventory)
        sender = asyncio.create_task(_send(node, context))
        try:
            async for message in messages:
                if message.HasField("sample"):
                    await self._take_sample(node, message.sample)
                elif message.HasField("run_end"):
                    await self._end_run(node, message.run_end)
        except Refused as refusal:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(refusal))
        except CannotMeasure as error:
            await context.abort(grpc.StatusCode.INTERNAL, str(error))
        finally:
            sender.cancel()
            self._nodes.leave(node)

    async def _take_sample(self, node: Node, sample: Sample) -> None:
        assigned = _assigned(node, sample.run_id)
        run = assigned.run
        if (sample.tier_tokens, sample.short_context) != (run.tier_tokens, run.short_context):
            raise Refused(f"run {run.id} was assigned at another tier")
        if name := _impossible_figure(sample):
            raise Refused(f"sample {run.id}/{sample.index} has a negative or non-finite {name}")
        if await self._store.add_sample(sample):
            assigned.results.put_nowait(sample)
        node.outbox.put_nowait(AggregatorMessage(ack=Ack(run_id=run.id, index=sample.index)))

    async def _end_run(self, node: Node, end: RunEnd) -> None:
        assigned = _assigned(node, end.run_id)
        await self._store.end_run(end)
        del node.assigned[end.run_id]
        assigned.results.put_nowait(end)


async def _send(node: Node, context: Context) -> None:
    while True:
        await context.write(await node.outbox.get())


def _assigned(node: Node, run_id: str) -> Assigned:
    if run_id not in node.assigned:
        raise Refused(f"run {run_id!r} is not assigned to {node.inventory.node}")
    return node.assigned[run_id]


def _impossible_figure(message: Message) -> str | None:
    """NaN is greater than no budget, so it would pass them all."""
    for field, value in message.ListFields():
        if isinstance(value, float) and not 0 <= value < math.inf:
            return str(field.name)
        if isinstance(value, Message) and (name := _impossible_figure(value)):
            return name
    return None
