"""The agents that are connected to this process. Everything else about them is in the store."""

import asyncio
from dataclasses import dataclass, field

from ctxcert.v1.agent_service_pb2 import AggregatorMessage


@dataclass
class Session:
    process: str
    enrolment: str
    # A string hangs up, and says why.
    outbox: asyncio.Queue[AggregatorMessage | str] = field(default_factory=asyncio.Queue)
    # Work is only given for cells that were reported on this very stream.
    reported: asyncio.Event = field(default_factory=asyncio.Event)
    stopped_run_id: str = ""

    def send(self, message: AggregatorMessage) -> None:
        self.outbox.put_nowait(message)

    def stop(self, run_id: str) -> None:
        if run_id != self.stopped_run_id:
            self.stopped_run_id = run_id
            self.send(AggregatorMessage(stop_run_id=run_id))


class Sessions(dict[str, Session]):
    def ready(self) -> set[str]:
        return {node for node, session in self.items() if session.reported.is_set()}

    def hang_up(self, node: str, why: str) -> None:
        if session := self.pop(node, None):
            session.outbox.put_nowait(why)
