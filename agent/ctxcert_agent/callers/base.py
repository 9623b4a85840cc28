"""What the worker needs from a caller."""

from typing import ClassVar, Protocol

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.wire.reply import OnOutput, Reply


class Caller(Protocol):
    """Sends turns on one stable context at a time."""

    kind: ClassVar[pb.Caller.ValueType]

    async def open(self, stable: str, output_tokens: int) -> None:
        """Start afresh on a stable context."""

    async def new_conversation(self) -> None:
        """Begin a new conversation on the same stable context. It is called before the first turn too."""

    async def turn(self, text: str, on_output: OnOutput) -> None:
        """Send the next message, and report output as this caller's user would see it. May raise Failure."""

    def take_replies(self) -> list[Reply]:
        """Return the exchanges with the backend since the last call, and forget them."""

    async def close(self) -> None:
        """Stop at once, even in mid-turn. `open` may follow."""
