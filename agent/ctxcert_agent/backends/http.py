"""What the backends that speak HTTP share."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import aiohttp
from yarl import URL

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.backends.http_wire import ChatStream, HttpDecoder, http_failure
from ctxcert_agent.config import Target
from ctxcert_agent.failure import Failure
from ctxcert_agent.local_process import LocalProcess, find_listener
from ctxcert_agent.privacy import api_key, without_key
from ctxcert_agent.reply import Message, OnOutput, Reply
from ctxcert_agent.tap import Decoder, Endpoint

_CONNECT_LIMIT_S = 5
_ANSWER_LIMIT_S = 15
_LARGEST_ANSWER = 64 << 20


class HttpBackend(Backend):
    stream_type: ClassVar[type[ChatStream]]

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.url = URL(target.url)
        self._key = api_key(target)
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            # llama-server sometimes drops a connection that is reused right after a stream.
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_LIMIT_S),
        )

    @abstractmethod
    def chat_request(self, messages: Sequence[Message], output_tokens: int) -> dict[str, Any]: ...

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.url.host or "", self.url.port or 0, self.url.scheme == "https")

    def through(self, tap_address: str) -> str:
        return f"http://{tap_address}{self.url.path.rstrip('/')}"

    def listener(self, program: str) -> LocalProcess | None:
        return find_listener(self.endpoint.host, self.endpoint.port, program)

    def new_decoder(self) -> Decoder:
        return HttpDecoder(self.stream_type)

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: object = None, limit_s: float = _ANSWER_LIMIT_S) -> tuple[int, str]:
        """GET, or POST when there is a body."""
        url = self.target.url + path
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                url,
                json=body,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=limit_s, sock_connect=_CONNECT_LIMIT_S),
            ) as response:
                data = bytearray()
                async for piece in response.content.iter_any():
                    data += piece
                    if len(data) > _LARGEST_ANSWER:
                        raise Failure(pb.ERROR_KIND_PROTOCOL, f"the answer from {url} does not end")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _connection_failure(url, error, limit_s) from None
        return response.status, data.decode(errors="replace")

    async def ask(self, path: str, body: object = None, limit_s: float = _ANSWER_LIMIT_S) -> Any:
        url = self.target.url + path
        status, text = await self.fetch(path, body, limit_s)
        if status != 200 or text.lstrip().startswith("<"):
            failure = http_failure(status, text)
            raise Failure(failure.kind, without_key(f"{url}: {failure}", self._key))
        try:
            return json.loads(text)
        except ValueError:
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"{url} did not answer with JSON") from None

    async def ask_if_offered(self, path: str, body: object = None) -> Any:
        """None when the server does not have that route."""
        try:
            return await self.ask(path, body)
        except Failure as failure:
            if failure.kind in (pb.ERROR_KIND_UNSUPPORTED, pb.ERROR_KIND_PROTOCOL):
                return None
            raise

    async def raw_turn(self, messages: Sequence[Message], output_tokens: int, on_output: OnOutput) -> Reply:
        url = self.target.url + self.stream_type.path
        stream = self.stream_type(Reply(time.monotonic()), on_output)
        request = self.chat_request(messages, output_tokens)
        try:
            async with self._session.post(url, json=request, allow_redirects=False) as response:
                stream.status = response.status
                async for data in response.content.iter_any():
                    stream.feed(time.monotonic(), data)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            stream.fail(_connection_failure(url, error, _CONNECT_LIMIT_S))
        except aiohttp.ClientError:
            pass  # the stream knows whether it was complete
        stream.end(time.monotonic())
        return stream.reply


def _connection_failure(url: str, error: Exception, limit_s: float) -> Failure:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return Failure(pb.ERROR_KIND_UNREACHABLE, f"cannot connect to {url} within {_CONNECT_LIMIT_S} s")
    if isinstance(error, TimeoutError):
        return Failure(pb.ERROR_KIND_TIMEOUT, f"{url} did not answer within {limit_s:.0f} s")
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = "connection refused" if isinstance(error.os_error, ConnectionRefusedError) else error.os_error
        return Failure(pb.ERROR_KIND_UNREACHABLE, f"cannot connect to {url}: {cause}")
    if isinstance(error, aiohttp.ClientResponseError):
        return Failure(pb.ERROR_KIND_PROTOCOL, f"{url} does not speak HTTP/1.1")
    # An HTTP/2 server does that to an HTTP/1.1 request.
    return Failure(pb.ERROR_KIND_PROTOCOL, f"{url} closed the connection without an answer")
