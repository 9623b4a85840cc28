"""Streamed chat answers over HTTP/1.1, read the same way from a raw turn and from the tap."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import h11

from ctxcert import limits
from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.allowance import Allowance
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.compression import BodyDecoder
from ctxcert_agent.wire.loose_json import dig, parse, text_at
from ctxcert_agent.wire.reply import OnOutput, Output, Reply, ToolCall

_MOST_OTHER_BYTES = 4096
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|head|body|\?xml)", re.I)
_OVERFLOW = re.compile(
    r"exceed_context_size|context[_ ](length|size|window)|maximum model length|input length|too long"
    r"|`inputs` (tokens|must have less)|exceed max_(num_tokens|input_len|seq_len)",  # TGI's and TensorRT-LLM's words
    re.I,
)
_OUT_OF_MEMORY = re.compile(r"out of memory|more system memory|failed to allocate|unable to allocate", re.I)
# A gateway's error page says that it limits the rate or the size of requests, or that the backend behind it is away.
_KINDS_OF_PAGES = {
    413: pb.ERROR_KIND_OVERFLOW,
    429: pb.ERROR_KIND_BUSY,
    502: pb.ERROR_KIND_UNREACHABLE,
    503: pb.ERROR_KIND_UNREACHABLE,
    504: pb.ERROR_KIND_UNREACHABLE,
}


def http_failure(status: int, body: str) -> Failure:
    """Return the failure that an error's status and body stand for."""
    if _WEB_PAGE.match(body):
        kind = _KINDS_OF_PAGES.get(status, pb.ERROR_KIND_PROTOCOL)
        return Failure(kind, f"the server answered with an HTML page (HTTP {status}), not a backend's API")
    parsed = parse(body)
    complaint = str(dig(parsed, "error", "message") or dig(parsed, "error") or dig(parsed, "message") or body)
    if status in (401, 403):
        advice = "give its key with --api-key-env or --api-key-file"
        return Failure(pb.ERROR_KIND_SETUP, f"the backend refused access: {complaint} (HTTP {status}); {advice}")
    if status in (429, 503):
        kind = pb.ERROR_KIND_BUSY
    elif _OUT_OF_MEMORY.search(complaint):
        kind = pb.ERROR_KIND_OUT_OF_MEMORY
    elif status == 413 or _OVERFLOW.search(body):
        kind = pb.ERROR_KIND_OVERFLOW
    elif status == 501 or 300 <= status < 500:
        kind = pb.ERROR_KIND_UNSUPPORTED
    else:
        kind = pb.ERROR_KIND_BACKEND
    return Failure(kind, f"the backend said: {complaint} (HTTP {status})")


class ChatStream(ABC):
    """Reads the body of one answer into a reply. The body is a series of lines that each hold a JSON object."""

    path: str  # of the request, from the server's root

    def __init__(self, reply: Reply, on_output: OnOutput = lambda _: None) -> None:
        self.reply = reply
        self.status = 0
        self.is_cut_off = False  # it went past a limit, and nothing more is read
        self._on_output = on_output
        self._allowance = Allowance()
        self._pending = bytearray()  # the start of a line whose end has not come yet
        self._other = b""  # what is not an event: an error's body, or a web page
        self._seen_event = False

    @property
    def is_refusal(self) -> bool:
        return self.status not in (0, 200)

    @abstractmethod
    def payload(self, line: bytes) -> bytes | None:
        """Return the JSON in a line, or None if it holds none."""

    @abstractmethod
    def event(self, at: float, event: Any) -> None:
        """Add the output and the figures in one JSON object to the reply."""

    def output(self, at: float, text: object, thinking: bool = False) -> None:
        """Add a piece of output and report it. Anything but a text that is not empty is ignored."""
        if isinstance(text, str) and text:
            output = Output(at, text, thinking)
            self.reply.outputs.append(output)
            self._on_output(output)

    def tool_calls(self, at: float, pieces: list[Any]) -> None:
        """Add pieces of tool calls. They count as output, since the model took as long to write them as any text."""
        calls = self.reply.calls
        for piece in pieces:
            name = text_at(piece, "function", "name") or ""
            arguments = dig(piece, "function", "arguments")
            if not isinstance(arguments, str):
                arguments = "" if arguments is None else json.dumps(arguments)
            index = dig(piece, "index")
            if not isinstance(index, int):
                index = len(calls) if name else max(calls, default=0)
            call = calls.setdefault(index, ToolCall())
            if name != call.name:  # some servers repeat the name in every piece
                call.name += name
            call.arguments += arguments
            if len(calls) > limits.TOOL_CALLS or len(call.name) + len(call.arguments) > limits.TOOL_CALL_CHARS:
                limit = f"{limits.TOOL_CALLS:,} calls of {limits.TOOL_CALL_CHARS:,} characters each"
                raise Failure(pb.ERROR_KIND_PROTOCOL, f"the backend's tool calls do not end: the limit is {limit}")
            self.output(at, name + arguments)

    def feed(self, at: float, data: bytes) -> None:
        """Read the next bytes of the body, which may be split anywhere. Past a limit the reply fails."""
        if self.is_cut_off:
            return
        try:
            self._read_lines(at, data)
        except Failure as failure:
            self.is_cut_off = True
            self.fail(failure)

    def _read_lines(self, at: float, data: bytes) -> None:
        self._allowance.spend(pieces=data.count(b"\n"))
        *line_ends, rest = data.split(b"\n")
        for line_end in line_ends:
            self._extend_line(line_end)
            self._read_line(at, bytes(self._pending).strip())
            self._pending.clear()
        self._extend_line(rest)

    def _extend_line(self, data: bytes) -> None:
        if len(self._pending) + len(data) > limits.ANSWER_LINE_BYTES:
            limit = limits.in_mib(limits.ANSWER_LINE_BYTES)
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"the backend sent an endless line: the limit is {limit}")
        self._pending += data

    def end(self, at: float) -> None:
        """Finish the reply, whether the server ended the body or the connection broke."""
        if self._pending:
            self.feed(at, b"\n")
        other = self._other.decode(errors="replace")
        if self.is_refusal:
            failure = http_failure(self.status, other)
            if self.status in (502, 504):  # the backend took the turn, and failed it or was too slow for its gateway
                failure.kind = pb.ERROR_KIND_BACKEND
            self.fail(failure)
            self.reply.status = self.status
            self.reply.report(prompt_tokens=dig(parse(self._other), "error", "n_prompt_tokens"))
        elif other and not self._seen_event:
            failure = http_failure(self.status, other)
            if failure.kind == pb.ERROR_KIND_BACKEND:  # the body names no cause that we know
                failure = Failure(pb.ERROR_KIND_PROTOCOL, f"the answer is not a chat stream: {other}")
            self.fail(failure)
        elif not self.reply.figures.ending:
            count = len(self.reply.outputs)
            self.fail(Failure(pb.ERROR_KIND_BACKEND, f"the backend broke off after {count} pieces of output"))

    def fail(self, failure: Failure) -> None:
        """Mark the reply as failed. The first failure is the one that is kept."""
        if self.reply.failure is None:
            self.reply.failure = failure

    def _read_line(self, at: float, line: bytes) -> None:
        payload = self.payload(line) if self.status == 200 else None
        event = parse(payload) if payload else None
        if not isinstance(event, dict):
            self._other = (self._other + line)[:_MOST_OTHER_BYTES]
            return
        self._seen_event = True
        if event.get("error") or event.get("object") == "error":
            self.fail(http_failure(self.status, json.dumps(event)))
        else:
            self.event(at, event)
            self.reply.report_model(event.get("model"))


class HttpDecoder:
    """Follows both halves of a relayed connection, and reads the answers to chat requests."""

    def __init__(self, stream_type: type[ChatStream]) -> None:
        self._stream_type = stream_type
        self._replies: list[Reply] = []
        self._requests = h11.Connection(h11.SERVER)
        self._request_body = bytearray()
        self._unanswered: deque[ChatStream | None] = deque()  # None for a request that is not a chat
        self._responses = _response_parser()
        self._body: BodyDecoder | None = None  # of the response that is being read
        self._client_left = False

    def take(self) -> list[Reply]:
        for stream in self._unanswered:
            if stream and stream.is_refusal:  # the caller gave up at the status, and the body is still to come
                stream.end(time.monotonic())
        replies = self._replies
        self._replies = []
        return replies

    def from_client(self, at: float, data: bytes) -> None:
        if not data:
            self._client_left = True
        if self._client_left:
            return
        self._requests.receive_data(data)
        while event := _next_event(self._requests):
            if isinstance(event, h11.Request):
                self._begin_request(at, event)
            elif isinstance(event, h11.Data):
                self._request_body += event.data
            elif isinstance(event, h11.EndOfMessage):
                self._end_request()
            else:
                return

    def from_server(self, at: float, data: bytes) -> None:
        self._responses.receive_data(data)
        while self._unanswered and (event := _next_event(self._responses)):
            stream = self._unanswered[0]
            if isinstance(event, h11.Response) and stream:
                stream.status = event.status_code
                self._body = BodyDecoder(event)
            elif isinstance(event, h11.Data) and stream and self._body:
                try:
                    stream.feed(at, self._body.decode(bytes(event.data)))
                except Failure as failure:
                    stream.fail(failure)
            elif isinstance(event, h11.EndOfMessage | h11.ConnectionClosed):
                self._end_response(at, is_complete=isinstance(event, h11.EndOfMessage))

    def _begin_request(self, at: float, head: h11.Request) -> None:
        is_chat = head.target.decode().endswith(self._stream_type.path)
        self._unanswered.append(self._stream_type(Reply(at)) if is_chat else None)
        self._request_body.clear()

    def _end_request(self) -> None:
        stream = self._unanswered[-1] if self._unanswered else None
        if stream:
            stream.reply.request = self._request_body.decode(errors="replace")
            self._replies.append(stream.reply)
        self._requests = _carry_over(self._requests, h11.Connection(h11.SERVER))

    def _end_response(self, at: float, *, is_complete: bool) -> None:
        stream = self._unanswered.popleft()
        # An answer that is cut off because the client left is not the backend's failure.
        if stream and (is_complete or stream.is_refusal or not self._client_left):
            stream.end(at)
        self._responses = _carry_over(self._responses, _response_parser())


def _response_parser() -> h11.Connection:
    """Return a parser for one response.

    h11 expects to take part in a conversation. To only listen, each message gets a parser of its own.
    """
    parser = h11.Connection(h11.CLIENT)
    parser.send(h11.Request(method="GET", target="/", headers=[("Host", "tap")]))
    parser.send(h11.EndOfMessage())
    return parser


def _carry_over(old: h11.Connection, new: h11.Connection) -> h11.Connection:
    """Return the new parser, with the bytes that the old one has not used."""
    unused, _closed = old.trailing_data
    if unused:
        new.receive_data(unused)
    return new


def _next_event(parser: h11.Connection) -> h11.Event | None:
    """Return the next event, or None if it needs more bytes. Broken HTTP counts as a closed connection."""
    try:
        event = parser.next_event()
    except h11.RemoteProtocolError:
        return h11.ConnectionClosed()
    return event if isinstance(event, h11.Event) else None
