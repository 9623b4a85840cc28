"""The agents that are connected to this process. Everything else about them is in the store."""

import asyncio
from dataclasses import dataclass, field

from ctxcert.abilities import UNSTATED
from ctxcert.rpc.refusals import REMOVED
from ctxcert.v1.agent_service_pb2 import AggregatorMessage
from ctxcert_aggregator.store.db.core import Refused
from ctxcert_aggregator.store.members import CaReplaced, NodeRemoved

_FEW_AGENTS = 20


@dataclass
class Session:
    """One agent's open stream."""

    process: str
    enrolment: str  # empty on the private socket of `ctxcert certify`
    abilities: frozenset[str] = UNSTATED
    ca: str = ""  # the issuer of its identity
    # A refusal hangs up on the agent. None says that the agent's own messages have ended.
    outbox: asyncio.Queue[AggregatorMessage | Refused | None] = field(default_factory=asyncio.Queue)
    # Work is only given for cells that were reported on this very stream.
    reported: asyncio.Event = field(default_factory=asyncio.Event)
    stopped_run_id: str = ""

    def send(self, message: AggregatorMessage) -> None:
        self.outbox.put_nowait(message)

    def stop(self, run_id: str) -> None:
        """Tell the agent to stop a run, unless it has been told already."""
        if run_id != self.stopped_run_id:
            self.stopped_run_id = run_id
            self.send(AggregatorMessage(stop_run_id=run_id))


class Sessions(dict[str, Session]):
    """The sessions, by node."""

    def ready(self) -> set[str]:
        """Return the nodes that can be given work."""
        return {node for node, session in self.items() if session.reported.is_set()}

    def are_many(self) -> bool:
        """Return whether so many agents are connected that their work is better done in batches."""
        return len(self) > _FEW_AGENTS

    def hang_up(self, node: str, why: str) -> None:
        """End a node's stream, if it has one."""
        self._end(node, Refused(why))

    def hang_up_removed(self, node: str) -> None:
        """End the stream of a node that was removed from the fleet, if it has one."""
        self._end(node, NodeRemoved(f"{node} {REMOVED}"))

    def hang_up_left_behind(self, node: str) -> None:
        """End the stream of a node whose identity is from a CA that was replaced."""
        self._end(node, CaReplaced(node))

    def _end(self, node: str, refusal: Refused) -> None:
        if session := self.pop(node, None):
            session.outbox.put_nowait(refusal)
