"""What passes between the agent and its worker, one to a line: an assignment down, and messages up."""

import base64
import pickle
from dataclasses import dataclass
from pathlib import Path

from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.run_pb2 import Run
from ctxcert_agent.target import Target


@dataclass(frozen=True)
class Assignment:
    """The aggregator's run, and what only the agent's own config may name.

    It is pickled, since it only ever goes down a pipe from the agent to its own child.
    """

    run: Run
    cell: Cell
    target: Target
    pids: list[int]  # of the backend
    cache_dir: Path
    scratch: Path

    def to_line(self) -> bytes:
        """Return the line for the worker's stdin."""
        return base64.b64encode(pickle.dumps(self)) + b"\n"

    @staticmethod
    def from_line(line: bytes) -> "Assignment":
        """Return the assignment in a line from `to_line`."""
        assignment: Assignment = pickle.loads(base64.b64decode(line))
        return assignment


def to_line(message: AgentMessage) -> bytes:
    """Return the line that carries a message on the worker's stdout."""
    return base64.b64encode(message.SerializeToString()) + b"\n"


def from_line(line: bytes) -> AgentMessage:
    """Return the message in a line of the worker's stdout."""
    return AgentMessage.FromString(base64.b64decode(line.strip(), validate=True))
