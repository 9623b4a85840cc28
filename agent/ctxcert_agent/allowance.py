"""Counting what another program sends for one answer, so that one that never ends cannot fill the memory."""

from ctxcert import limits
from ctxcert.v1.sample_pb2 import ERROR_KIND_PROTOCOL, ErrorKind
from ctxcert_agent.failure import Failure


class Allowance:
    """What one answer may still bring. A piece is a line or a message."""

    def __init__(self, what: str = "the backend's answer", kind: ErrorKind.ValueType = ERROR_KIND_PROTOCOL) -> None:
        self._what = what
        self._kind = kind
        self.bytes_left = limits.ANSWER_BYTES
        self._pieces_left = limits.ANSWER_PIECES

    def spend(self, size_bytes: int = 0, pieces: int = 0) -> None:
        """Count what has come. Raises Failure past a limit, and at every call after that."""
        self.bytes_left -= size_bytes
        self._pieces_left -= pieces
        if self.bytes_left < 0:
            raise self._past(limits.in_mib(limits.ANSWER_BYTES))
        if self._pieces_left < 0:
            raise self._past(f"{limits.ANSWER_PIECES:,} pieces")

    def _past(self, limit: str) -> Failure:
        return Failure(self._kind, f"{self._what} does not end: it was cut off at the limit of {limit}")
