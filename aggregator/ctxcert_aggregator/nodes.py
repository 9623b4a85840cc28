"""The agents that are connected now."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from ctxcert.v1.agent_service_pb2 import AggregatorMessage, Inventory
from ctxcert.v1.run_pb2 import Run, RunEnd
from ctxcert.v1.sample_pb2 import Sample


@dataclass
class Assigned:
    run: Run
    # What the store has taken for it, ending with its end; None if the agent went away first.
    results: asyncio.Queue[Sample | RunEnd | None] = field(default_factory=asyncio.Queue)


@dataclass
class Node:
    inventory: Inventory
    outbox: asyncio.Queue[AggregatorMessage] = field(default_factory=asyncio.Queue)
    assigned: dict[str, Assigned] = field(default_factory=dict)  # by run id, until the run ends
    device: asyncio.Lock = field(default_factory=asyncio.Lock)  # one job at a time
    connected: bool = True

    def assign(self, run: Run) -> Assigned:
        assigned = self.assigned[run.id] = Assigned(run)
        self.outbox.put_nowait(AggregatorMessage(run=run))
        if not self.connected:
            assigned.results.put_nowait(None)
        return assigned

    def stop(self, run: Run) -> None:
        self.outbox.put_nowait(AggregatorMessage(stop_run_id=run.id))


class Nodes:
    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._arrivals: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    def __contains__(self, name: str) -> bool:
        return name in self._nodes

    def join(self, inventory: Inventory) -> Node:
        node = self._nodes[inventory.node] = Node(inventory)
        self._arrivals.pop(inventory.node, asyncio.Event()).set()
        return node

    def leave(self, node: Node) -> None:
        del self._nodes[node.inventory.node]
        node.connected = False
        for assigned in node.assigned.values():
            assigned.results.put_nowait(None)

    async def wait_for(self, name: str) -> Node:
        while name not in self._nodes:
            await self._arrivals[name].wait()
        return self._nodes[name]
