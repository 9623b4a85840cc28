"""Streamed chat answers over HTTP/1.1, read the same way from a raw turn and from the tap."""

import json
import re
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import h11

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.loose_json import dig, parse
from ctxcert_agent.wire.reply import OnOutput, Output, Reply

_LONGEST_LINE = 16 << 20
_OVERFLOW = re.compile(
    r"exceed_context_size|context[_ ](length|size|window)|maximum model length|input length|too long", re.I
)
_OUT_OF_MEMORY = re.compile(r"out of memory|more system memory|failed to allocate|unable to allocate", re.I)


def http_failure(status: int, body: str) -> Failure:
    if re.match(r"\s*<(!doctype|html|head|body|\?xml)", body, re.I):
        # A gateway's error page says that the backend behind it is away.
        kind = pb.ERROR_KIND_UNREACHABLE if status in (502, 503, 504) else pb.ERROR_KIND_PROTOCOL
        return Failure(kind, f"the server answered with an HTML page (HTTP {status}), not a backend's API")
    parsed = parse(body)
    said = str(dig(parsed, "error", "message") or dig(parsed, "error") or dig(parsed, "message") or body)
    if status in (401, 403):
        advice = "give its key with --api-key-env or --api-key-file"
        return Failure(pb.ERROR_KIND_SETUP, f"the backend refused access: {said} (HTTP {status}); {advice}")
    if status in (429, 503):
        kind = pb.ERROR_KIND_BUSY
    elif _OUT_OF_MEMORY.search(said):
        kind = pb.ERROR_KIND_OUT_OF_MEMORY
    elif status == 413 or _OVERFLOW.search(body):
        kind = pb.ERROR_KIND_OVERFLOW
    elif status == 501 or 300 <= status < 500:
        kind = pb.ERROR_KIND_UNSUPPORTED
    else:
        kind = pb.ERROR_KIND_BACKEND
    return Failure(kind, f"the backend said: {said} (HTTP {status})")


class ChatStream(ABC):
    """The body of one answer, which is a series of lines that each hold a JSON object."""

    path: str  # of the request, from the server's root

    def __init__(self, reply: Reply, on_output: OnOutput = lambda _: None) -> None:
        self.reply = reply
        self.status = 0
        self._on_output = on_output
        self._pending = b""
        self._other = b""  # what is no event: an error's body, or a web page
        self._seen_event = False

    @abstractmethod
    def payload(self, line: bytes) -> bytes | None:
        """The JSON in a line, or None if it holds none."""

    @abstractmethod
    def event(self, at: float, event: Any) -> None: ...

    def output(self, at: float, text: object, thinking: bool = False) -> None:
        if isinstance(text, str) and text:
            self.reply.outputs.append(Output(at, text, thinking))
            self._on_output(self.reply.outputs[-1])

    def feed(self, at: float, data: bytes) -> None:
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            self._line(at, line.strip())
        if len(self._pending) > _LONGEST_LINE:
            self._pending = b""
            self.fail(Failure(pb.ERROR_KIND_PROTOCOL, "the backend sent an endless line"))

    def end(self, at: float) -> None:
        """The body is over, whether the server finished it or the connection broke."""
        self.feed(at, b"\n")
        other = self._other.decode(errors="replace")
        if self.status and self.status != 200:
            failure = http_failure(self.status, other)
            if self.status in (502, 504):  # the backend took the turn, and failed it or was too slow for its gateway
                failure.kind = pb.ERROR_KIND_BACKEND
            self.fail(failure)
            self.reply.report(prompt_tokens=dig(parse(self._other), "error", "n_prompt_tokens"))
        elif other and not self._seen_event:
            failure = http_failure(self.status, other)
            plain = Failure(pb.ERROR_KIND_PROTOCOL, f"the answer is not a chat stream: {other}")
            self.fail(plain if failure.kind == pb.ERROR_KIND_BACKEND else failure)
        elif not self.reply.figures.ending:
            count = len(self.reply.outputs)
            self.fail(Failure(pb.ERROR_KIND_BACKEND, f"the backend broke off after {count} pieces of output"))

    def fail(self, failure: Failure) -> None:
        self.reply.failure = self.reply.failure or failure

    def _line(self, at: float, line: bytes) -> None:
        payload = self.payload(line) if self.status == 200 else None
        event = parse(payload) if payload else None
        if not isinstance(event, dict):
            self._other = (self._other + line)[:4096]
            return
        self._seen_event = True
        if event.get("error") or event.get("object") == "error":
            self.fail(http_failure(self.status, json.dumps(event)))
        else:
            self.event(at, event)


class HttpDecoder:
    """Follows both halves of a relayed connection, and reads the answers to chat requests."""

    def __init__(self, stream_type: type[ChatStream]) -> None:
        self._stream_type = stream_type
        self._replies: list[Reply] = []
        self._requests = h11.Connection(h11.SERVER)
        self._request_body = bytearray()
        self._unanswered: deque[ChatStream | None] = deque()  # None for a request that is no chat
        self._responses = _response_parser()
        self._client_left = False

    def take(self) -> list[Reply]:
        replies, self._replies = self._replies, []
        return replies

    def from_client(self, at: float, data: bytes) -> None:
        self._client_left |= not data
        if self._client_left:
            return
        self._requests.receive_data(data)
        while event := _next_event(self._requests):
            if isinstance(event, h11.Request):
                is_chat = event.target.decode().endswith(self._stream_type.path)
                self._unanswered.append(self._stream_type(Reply(at)) if is_chat else None)
                self._request_body.clear()
            elif isinstance(event, h11.Data):
                self._request_body += event.data
            elif isinstance(event, h11.EndOfMessage):
                if self._unanswered and (stream := self._unanswered[-1]):
                    stream.reply.request = self._request_body.decode(errors="replace")
                    self._replies.append(stream.reply)
                self._requests = _carry_over(self._requests, h11.Connection(h11.SERVER))
            else:
                return

    def from_server(self, at: float, data: bytes) -> None:
        self._responses.receive_data(data)
        while self._unanswered and (event := _next_event(self._responses)):
            stream = self._unanswered[0]
            if isinstance(event, h11.Response) and stream:
                stream.status = event.status_code
            elif isinstance(event, h11.Data) and stream:
                stream.feed(at, bytes(event.data))
            elif isinstance(event, h11.EndOfMessage | h11.ConnectionClosed):
                self._unanswered.popleft()
                if stream and (isinstance(event, h11.EndOfMessage) or not self._client_left):
                    stream.end(at)
                self._responses = _carry_over(self._responses, _response_parser())


# h11 expects to take part in a conversation. To only listen, each message gets a parser of its own.
def _response_parser() -> h11.Connection:
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method="GET", target="/", headers=[("Host", "tap")]))
    parser.send(h11.EndOfMessage())
    return parser


def _carry_over(old: h11.Connection, new: h11.Connection) -> h11.Connection:
    if rest := old.trailing_data[0]:
        new.receive_data(rest)
    return new


def _next_event(parser: h11.Connection) -> h11.Event | None:
    try:
        event = parser.next_event()
    except h11.RemoteProtocolError:
        return h11.ConnectionClosed()
    return event if isinstance(event, h11.Event) else None
