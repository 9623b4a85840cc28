"""Reading modeld's calls from the HTTP/2 frames of a relayed connection."""

from collections.abc import Iterator
from urllib.parse import unquote

import hpack
from hyperframe import frame as frames
from hyperframe.exceptions import HyperframeError

from ctxcert.v1.sample_pb2 import ERROR_KIND_PROTOCOL
from ctxcert_agent.backends.modeld.calls import SERVICE, Call, read_turns
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.loose_json import parse
from ctxcert_agent.wire.reply import Reply

_PREFACE_BYTES, _FRAME_HEADER_BYTES, _MESSAGE_HEADER_BYTES = 24, 9, 5


class _Half:
    """One direction of a connection. Header compression has state, so every frame must pass through."""

    def __init__(self, skip: int = 0) -> None:
        self._skip = skip
        self._buffer = bytearray()
        self._block = b""
        self._bodies: dict[int, bytearray] = {}
        self._headers = hpack.Decoder()
        self._headers.max_allowed_table_size = 1 << 24  # the peers agree on the limit between themselves

    def events(self, data: bytes) -> Iterator[tuple[int, dict[str, str] | bytes | None]]:
        """By stream: a block of headers, a whole gRPC message, or None for a reset."""
        self._buffer += data[self._skip :]
        self._skip = max(0, self._skip - len(data))
        while frame := self._next_frame():
            if isinstance(frame, frames.HeadersFrame | frames.ContinuationFrame):
                self._block += frame.data
                if "END_HEADERS" in frame.flags:
                    block, self._block = self._block, b""
                    yield frame.stream_id, {str(name): str(value) for name, value in self._headers.decode(block)}
            elif isinstance(frame, frames.DataFrame):
                for message in self._messages(frame):
                    yield frame.stream_id, message
            elif isinstance(frame, frames.RstStreamFrame):
                yield frame.stream_id, None

    def _next_frame(self) -> frames.Frame | None:
        if len(self._buffer) < _FRAME_HEADER_BYTES:
            return None
        frame, length = frames.Frame.parse_frame_header(memoryview(self._buffer[:_FRAME_HEADER_BYTES]))
        end = _FRAME_HEADER_BYTES + length
        if len(self._buffer) < end:
            return None
        frame.parse_body(memoryview(self._buffer[_FRAME_HEADER_BYTES:end]))
        del self._buffer[:end]
        return frame

    def _messages(self, frame: frames.DataFrame) -> Iterator[bytes]:
        body = self._bodies.setdefault(frame.stream_id, bytearray())
        body += frame.data
        while len(body) >= (end := _MESSAGE_HEADER_BYTES + int.from_bytes(body[1:_MESSAGE_HEADER_BYTES])):
            yield bytes(body[_MESSAGE_HEADER_BYTES:end])
            del body[:end]


class ModeldDecoder:
    def __init__(self) -> None:
        self._client, self._server = _Half(skip=_PREFACE_BYTES), _Half()
        self._open: dict[int, Call] = {}
        self._calls: list[Call] = []
        self._unreadable: list[Reply] = []
        self._done = False

    def take(self) -> list[Reply]:
        replies = read_turns(self._calls) + self._unreadable
        self._calls, self._unreadable = [], []
        return replies

    def from_client(self, at: float, data: bytes) -> None:
        self._done |= not data
        for stream, event in self._events(self._client, at, data):
            if isinstance(event, dict):
                self._open[stream] = Call(event.get(":path", "").removeprefix(SERVICE), at)
                self._calls.append(self._open[stream])
            elif event is None:
                self._open.pop(stream, None)
            elif stream in self._open:
                self._open[stream].request = parse(event)

    def from_server(self, at: float, data: bytes) -> None:
        if not data and not self._done:
            for stream in list(self._open):
                self._end(stream, at, "the connection closed in mid-call")
        for stream, event in self._events(self._server, at, data):
            if stream not in self._open:
                continue
            if event is None:
                self._end(stream, at, "the call was reset")
            elif isinstance(event, bytes):
                self._open[stream].messages.append((at, parse(event)))
            elif (status := event.get("grpc-status")) is not None:
                self._end(stream, at, None if status == "0" else unquote(event.get("grpc-message") or status))

    def _end(self, stream: int, at: float, error: str | None) -> None:
        call = self._open.pop(stream)
        call.ended, call.error = at, error

    def _events(self, half: _Half, at: float, data: bytes) -> Iterator[tuple[int, dict[str, str] | bytes | None]]:
        try:
            yield from () if self._done else half.events(data)
        except (HyperframeError, hpack.HPACKError) as error:
            self._done = True
            self._unreadable.append(Reply(at, failure=Failure(ERROR_KIND_PROTOCOL, f"this is not HTTP/2: {error}")))
