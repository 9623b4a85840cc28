"""The exception for things that go wrong outside ctxcert."""

import re

from ctxcert.v1.sample_pb2 import Error, ErrorKind

_LONGEST_MESSAGE_CHARS = 500


class Failure(Exception):
    """Something outside ctxcert went wrong. `kind` is the class of cause that samples and reports carry."""

    def __init__(self, kind: ErrorKind.ValueType, message: str) -> None:
        super().__init__(_one_short_line(message))
        self.kind = kind

    def as_error(self) -> Error:
        """Return the failure as a proto message."""
        return Error(kind=self.kind, message=str(self))


class ToolsRefused(Failure):
    """The backend refused a request for its tools, and so not for its size."""


class Dropped(Failure):
    """A request for facts ended without a whole answer, as it does at a forwarder whose backend is down."""


class NotTrusted(Failure):
    """A server answers at the address, with a TLS certificate that is not trusted."""


def _one_short_line(message: str) -> str:
    """Return the message as one short, printable line, since other programs' words reach terminals and records."""
    line = re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", message).strip()
    if len(line) > _LONGEST_MESSAGE_CHARS:
        return line[:_LONGEST_MESSAGE_CHARS] + "..."
    return line
