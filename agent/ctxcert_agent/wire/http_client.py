"""One HTTP/1.1 request on a connection of its own: llama-server sometimes drops one that is reused after a stream.

It is h11 on a bare socket. A full client library would be half of every worker's start-up, and would stand between
the bytes and the clock.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import h11
from yarl import URL

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.compression import BodyDecoder
from ctxcert_agent.wire.endpoint import Endpoint, unreachable

_CONNECT_LIMIT_S = 5


class BrokenOff(Failure):
    """The server took the connection, and did not finish an answer on it."""


class Closed(BrokenOff):
    """The connection was closed or reset, with nothing wrong in what came before."""


class Response(asyncio.Protocol):
    """The answer to one request. Bytes get their time as they arrive, and are parsed when they are asked for."""

    def __init__(self, url: URL, parser: h11.Connection) -> None:
        self.status = 0
        self.retry_after_s: float | None = None  # how long an answer of 429 asks us to wait
        self._url = url
        self._parser = parser
        self._arrivals = asyncio.Queue[tuple[float, bytes]]()

    def data_received(self, data: bytes) -> None:
        self._arrivals.put_nowait((time.monotonic(), data))

    def connection_lost(self, error: Exception | None) -> None:
        self.data_received(b"")

    async def pieces(self) -> AsyncIterator[tuple[float, bytes]]:
        """Yield the body in pieces, each with the time at which it arrived. `status` is set before the first."""
        at = 0.0
        data = b""
        while True:
            try:
                event = self._parser.next_event()
            except h11.RemoteProtocolError:
                # An HTTP/2 server answers with frames of its own, or with nothing.
                if data:
                    raise BrokenOff(pb.ERROR_KIND_PROTOCOL, f"{self._url} does not speak HTTP/1.1") from None
                raise Closed(pb.ERROR_KIND_PROTOCOL, f"{self._url} closed the connection without an answer") from None
            if event is h11.NEED_DATA:
                at, data = await self._arrivals.get()
                self._parser.receive_data(data)
            elif isinstance(event, h11.Response):
                self.status = event.status_code
                self.retry_after_s = _retry_after_s(event)
                decoder = BodyDecoder(event)
            elif isinstance(event, h11.Data):
                yield at, decoder.decode(bytes(event.data))
            elif not isinstance(event, h11.InformationalResponse):
                return


def _retry_after_s(head: h11.Response) -> float | None:
    """Return the wait in a rate limit's Retry-After, which is a number of seconds or a date."""
    value = dict(head.headers).get(b"retry-after", b"").decode(errors="replace")
    if head.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return None
    with contextlib.suppress(ValueError):
        return max(0, float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def endpoint_of(url: URL) -> Endpoint:
    """Return where the server of a URL listens."""
    return Endpoint(url.raw_host or "", url.port or 0, tls=url.scheme == "https")


@contextlib.asynccontextmanager
async def request(endpoint: Endpoint, url: URL, body: object, api_key: str | None) -> AsyncIterator[Response]:
    """Send a GET, or a POST when there is a body. Leaving closes the connection, which tells the backend to stop."""
    parser = h11.Connection(h11.CLIENT)
    message = _encode_request(parser, url, body, api_key)
    response = Response(url, parser)
    try:
        async with asyncio.timeout(_CONNECT_LIMIT_S):
            transport = await endpoint.connect(lambda: response)
    except TimeoutError:
        raise Failure(pb.ERROR_KIND_UNREACHABLE, f"cannot connect to {url} within {_CONNECT_LIMIT_S} s") from None
    except (OSError, UnicodeError) as error:  # UnicodeError is for a name that DNS cannot hold
        raise unreachable(str(url), error) from None
    try:
        transport.write(message)
        yield response
    finally:
        transport.abort()


def _encode_request(parser: h11.Connection, url: URL, body: object, api_key: str | None) -> bytes:
    headers = {
        "Host": url.host_port_subcomponent or "",
        "User-Agent": "ctxcert",
        "Accept": "*/*",
        "Accept-Encoding": "identity",
        "Connection": "close",
    }
    data = b"" if body is None else json.dumps(body).encode()
    if data:
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(data))}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    method = "POST" if data else "GET"
    head = h11.Request(method=method, target=url.raw_path_qs, headers=list(headers.items()))
    return parser.send(head) + parser.send(h11.Data(data)) + parser.send(h11.EndOfMessage())
