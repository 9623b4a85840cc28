"""Reading modeld's calls from the HTTP/2 frames of a relayed connection."""

from collections.abc import Iterator
from urllib.parse import unquote

import hpack
from hyperframe import frame as frames
from hyperframe.exceptions import HyperframeError

from ctxcert.v1.sample_pb2 import ERROR_KIND_PROTOCOL
from ctxcert_agent.allowance import Allowance
from ctxcert_agent.backends.modeld.calls import SERVICE, Call, TimedMessage, read_turns
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.loose_json import parse
from ctxcert_agent.wire.reply import Reply

_PREFACE_BYTES = 24  # what an HTTP/2 client sends before its first frame
_FRAME_HEADER_BYTES = 9
_MESSAGE_HEADER_BYTES = 5  # gRPC's: one byte of flags, then the message's length

# A block of headers, a whole gRPC message, or None for a reset.
_Event = dict[str, str] | bytes | None


class _FrameReader:
    """Reads one direction of a connection. Header compression has state, so every frame must pass through."""

    def __init__(self, skip_bytes: int = 0) -> None:
        self._skip_bytes = skip_bytes
        self._buffer = bytearray()
        self._header_block = b""
        self._bodies: dict[int, bytearray] = {}
        self._header_decoder = hpack.Decoder()
        self._header_decoder.max_allowed_table_size = 2**24  # the peers agree on the real limit between themselves

    def events(self, data: bytes) -> Iterator[tuple[int, _Event]]:
        """Yield each event that this data completes, with the id of its stream."""
        self._buffer += data[self._skip_bytes :]
        self._skip_bytes = max(0, self._skip_bytes - len(data))
        while frame := self._next_frame():
            if isinstance(frame, frames.HeadersFrame | frames.ContinuationFrame):
                self._header_block += frame.data
                if "END_HEADERS" in frame.flags:
                    yield frame.stream_id, self._take_headers()
            elif isinstance(frame, frames.DataFrame):
                for message in self._messages(frame):
                    yield frame.stream_id, message
            elif isinstance(frame, frames.RstStreamFrame):
                yield frame.stream_id, None

    def _take_headers(self) -> dict[str, str]:
        block = self._header_block
        self._header_block = b""
        return {str(name): str(value) for name, value in self._header_decoder.decode(block)}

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
        while True:
            length = int.from_bytes(body[1:_MESSAGE_HEADER_BYTES])
            end = _MESSAGE_HEADER_BYTES + length
            if len(body) < end:
                return
            yield bytes(body[_MESSAGE_HEADER_BYTES:end])
            del body[:end]


class ModeldDecoder:
    """Collects the calls on one tapped connection, and turns them into replies. Empty data means that a side closed."""

    def __init__(self) -> None:
        self._client = _FrameReader(skip_bytes=_PREFACE_BYTES)
        self._server = _FrameReader()
        self._open_calls: dict[int, Call] = {}  # by stream id
        self._calls: list[Call] = []
        self._unreadable: list[Reply] = []
        self._allowance = Allowance()
        self._done = False

    def take(self) -> list[Reply]:
        """Return the replies since the last call of this method."""
        replies = read_turns(self._calls) + self._unreadable
        self._calls = []
        self._unreadable = []
        self._allowance = Allowance()
        return replies

    def from_client(self, at: float, data: bytes) -> None:
        if not data:
            self._done = True
        for stream, event in self._events(self._client, at, data):
            if isinstance(event, dict):
                call = Call(event.get(":path", "").removeprefix(SERVICE), at)
                self._open_calls[stream] = call
                self._calls.append(call)
            elif event is None:
                self._open_calls.pop(stream, None)
            elif stream in self._open_calls:
                self._open_calls[stream].request = parse(event)

    def from_server(self, at: float, data: bytes) -> None:
        if not data and not self._done:
            for stream in list(self._open_calls):
                self._end_call(stream, at, "the connection closed in mid-call")
        for stream, event in self._events(self._server, at, data):
            if stream not in self._open_calls:
                continue
            if event is None:
                self._end_call(stream, at, "the call was reset")
            elif isinstance(event, bytes):
                if not self._has_room(at):
                    return
                self._open_calls[stream].messages.append(TimedMessage(at, parse(event)))
            elif "grpc-status" in event:
                self._end_call(stream, at, _error_in(event))

    def _has_room(self, at: float) -> bool:
        """Count one message. Past the limit, put a failure in the place of the calls, and read no more."""
        try:
            self._allowance.spend(pieces=1)
        except Failure as failure:
            self._done = True
            self._calls.clear()
            self._open_calls.clear()
            self._unreadable.append(Reply(at, failure=failure))
        return not self._done

    def _end_call(self, stream: int, at: float, error: str | None) -> None:
        call = self._open_calls.pop(stream)
        call.ended = at
        call.error = error

    def _events(self, reader: _FrameReader, at: float, data: bytes) -> Iterator[tuple[int, _Event]]:
        if self._done:
            return
        try:
            yield from reader.events(data)
        except (HyperframeError, hpack.HPACKError) as error:
            self._done = True
            self._unreadable.append(Reply(at, failure=Failure(ERROR_KIND_PROTOCOL, f"this is not HTTP/2: {error}")))


def _error_in(trailers: dict[str, str]) -> str | None:
    status = trailers["grpc-status"]
    if status == "0":
        return None
    return unquote(trailers.get("grpc-message") or status)
