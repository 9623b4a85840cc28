"""Undoing the compression that a proxy adds to an answer."""

import zlib

import h11

from ctxcert.v1.sample_pb2 import ERROR_KIND_PROTOCOL
from ctxcert_agent.allowance import Allowance
from ctxcert_agent.failure import Failure

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class BodyDecoder:
    """Decodes one answer's body piece by piece, so that each piece keeps its time of arrival."""

    def __init__(self, head: h11.Response) -> None:
        self._encoding = dict(head.headers).get(b"content-encoding", b"identity")[:20].decode(errors="replace").lower()
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._allowance = Allowance()

    def decode(self, data: bytes) -> bytes:
        """Return the plain bytes of the next piece. Raises Failure if they cannot be had, or are too many."""
        self._allowance.spend(len(data))
        if self._encoding == "identity":
            return data
        if self._encoding not in ("gzip", "deflate"):
            raise Failure(ERROR_KIND_PROTOCOL, f"the server answered in {self._encoding}; turn compression off there")
        if self._inflater.eof:  # zlib would keep whatever follows the end
            return b""
        try:
            plain = self._inflater.decompress(data, self._allowance.bytes_left + len(data) + 1)
        except zlib.error as error:
            raise Failure(ERROR_KIND_PROTOCOL, f"the server's {self._encoding} is broken: {error}") from None
        self._allowance.spend(max(0, len(plain) - len(data)))
        return plain
