"""The one exception for things that go wrong outside ctxcert."""

import re

from ctxcert.v1.sample_pb2 import Error, ErrorKind

_LONGEST = 500


class Failure(Exception):
    def __init__(self, kind: ErrorKind.ValueType, message: str) -> None:
        # Other programs' words reach terminals and records, so they are made one short, printable line.
        line = re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", message).strip()
        super().__init__(line if len(line) <= _LONGEST else line[:_LONGEST] + "...")
        self.kind = kind

    def as_error(self) -> Error:
        return Error(kind=self.kind, message=str(self))
