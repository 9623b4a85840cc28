"""What the backends that speak HTTP share."""

import asyncio
import contextlib
import re
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from yarl import URL

from ctxcert.text.nesting import TooComplex, parse_json
from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent import sharing
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.failure import Dropped, Failure
from ctxcert_agent.processes.address import find_server
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.http_client import BrokenOff, Closed, Response, endpoint_of, request
from ctxcert_agent.wire.http_stream import ChatStream, HttpDecoder, http_failure
from ctxcert_agent.wire.redact import api_key, without_key
from ctxcert_agent.wire.reply import Message, OnOutput, Reply
from ctxcert_agent.wire.tap import Decoder

_ANSWER_LIMIT_S = 15
_RATE_LIMIT_TRIES = 5
_LONGEST_RATE_LIMIT_S = 120  # after a longer Retry-After the backend counts as busy
# With these, a proxy says that the backend behind it is away. Those over 504 are Cloudflare's.
_GATEWAY_STATUSES = (502, 504, 520, 521, 522, 523, 524, 530)
_USUAL_API = "/v1"
API_VERSION = re.compile(r"/v\d+$")  # at the end of an address, it says where OpenAI's routes are

# The answers that may be asked for only once in a run of their server, by URL: that run's name, and the answer.
_single_answers: dict[str, tuple[str, tuple[int, str]]] = {}


class HttpBackend(Backend):
    """A backend with a JSON API, whose chat answers `stream_type` reads."""

    stream_type: ClassVar[type[ChatStream]]
    usual_api: ClassVar[str] = _USUAL_API
    how_to_enable_tools: ClassVar[str] = "turn on the server's tool calling, with a chat template that lists the tools"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        given_api = API_VERSION.search(URL(target.url).path)
        self._api = given_api[0] if given_api else self.usual_api
        self._root = target.url.removesuffix(self._api) if given_api else target.url
        self.url = URL(self._root)
        self._endpoint = endpoint_of(self.url)
        self._key = api_key(target)
        self._server_run = ""  # see `behind`
        self._known_process: LocalProcess | None = None

    @abstractmethod
    def chat_request(self, messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        """Return the JSON body of a raw turn."""

    @property
    def endpoint(self) -> Endpoint:
        return self._endpoint

    def url_through(self, tap_address: str) -> str:
        """Return the backend's URL with the tap's address in place of its own."""
        return f"http://{tap_address}{self.url.path.rstrip('/')}"

    def url_of(self, path: str) -> str:
        """Return the URL of a route. OpenAI's routes are named as /v1/..., wherever this server has them."""
        if path.startswith(_USUAL_API + "/"):
            path = self._api + path.removeprefix(_USUAL_API)
        return self._root + path

    def readdress(self, tap_address: str, data: bytes) -> bytes:
        """Put the backend's own name and API path into a request's head, since a proxy routes by them.

        A client writes the start of a head in one piece, and JSON holds no bare line break to be mistaken for one.
        """
        root = self.url.raw_path.rstrip("/")
        for method in ("GET", "POST"):
            usual_start = f"{method} {root}{_USUAL_API}/".encode()
            if self._api != _USUAL_API and data.startswith(usual_start):
                data = f"{method} {root}{self._api}/".encode() + data.removeprefix(usual_start)
        taps_host = f"\r\nHost: {tap_address}\r\n".encode()
        return data.replace(taps_host, f"\r\nHost: {self.url.host_port_subcomponent}\r\n".encode(), 1)

    def behind(self, process: LocalProcess | None, server_run: str) -> None:
        """Take the address for a router's way to this process. Each GET is then sent once in the named run of it."""
        self._known_process = process
        self._server_run = server_run

    def is_server(self, process: LocalProcess) -> bool:
        """Return whether a process is a server of this kind. A tunnel or a proxy listens too."""
        return process.runs(self.name)

    async def server_process(self) -> LocalProcess | None:
        """Return the process on this host that serves the backend's address."""
        if self._server_run:
            process = self._known_process
            return process if process and self.is_server(process) else None
        return await sharing.await_once(("process", self.name, self.target.url), self._find_process)

    async def _find_process(self) -> LocalProcess | None:
        found_before = self.seen_before.get(self.target.url)
        host, port = self.endpoint.host, self.endpoint.port
        process = await asyncio.to_thread(find_server, host, port, self.is_server, found_before)
        if process and process.is_forwarded:
            self.seen_before.put(self.target.url, process.instance)
        return process

    def new_decoder(self) -> Decoder:
        return HttpDecoder(self.stream_type)

    async def fetch(self, path: str, body: object = None, limit_s: float = _ANSWER_LIMIT_S) -> tuple[int, str]:
        """Send a GET, or a POST when there is a body, and return the answer's status and text."""
        if self._server_run and body is None:
            return await self.fetch_once(path, self._server_run)
        return await self._fetch_patiently(path, body, limit_s)

    async def fetch_once(self, path: str, server_run: str) -> tuple[int, str]:
        """Send a GET that counts as a use of the server, unless this run of the server has answered it before."""
        url = self.url_of(path)
        if url in _single_answers and _single_answers[url][0] == server_run:
            return _single_answers[url][1]
        status, text = await self._fetch_patiently(path, None, _ANSWER_LIMIT_S)
        if status in (200, 404, 501):  # any other answer may pass
            _single_answers[url] = (server_run, (status, text))
        return status, text

    async def _fetch_patiently(self, path: str, body: object, limit_s: float) -> tuple[int, str]:
        for tries in range(1, _RATE_LIMIT_TRIES + 1):
            response, text = await self._fetch(self.url_of(path), body, limit_s)
            if not await _waited_out(response, tries):
                break
        if response.status in _GATEWAY_STATUSES:
            message = f"{self.url_of(path)}: {http_failure(response.status, text)}"
            raise Failure(pb.ERROR_KIND_UNREACHABLE, without_key(message, self._key))
        return response.status, text

    async def _fetch(self, url: str, body: object, limit_s: float) -> tuple[Response, str]:
        data = bytearray()
        try:
            async with asyncio.timeout(limit_s), request(self.endpoint, URL(url), body, self._key) as response:
                async for _, piece in response.pieces():
                    data += piece
        except TimeoutError:
            raise Failure(pb.ERROR_KIND_TIMEOUT, f"{url} did not answer within {limit_s:.0f} s") from None
        except Closed as closed:
            raise Dropped(pb.ERROR_KIND_UNREACHABLE, str(closed)) from None
        return response, data.decode(errors="replace")

    async def ask(self, path: str, body: object = None, limit_s: float = _ANSWER_LIMIT_S) -> Any:
        """Return the JSON that the route answers with. Any other answer raises a `Failure`."""
        question = ("answer", self.url_of(path), repr(body))
        return await sharing.await_once(question, lambda: self._ask(path, body, limit_s))

    async def _ask(self, path: str, body: object, limit_s: float) -> Any:
        url = self.url_of(path)
        status, text = await self.fetch(path, body, limit_s)
        is_web_page = text.lstrip().startswith("<")
        if status != 200 or is_web_page:
            failure = http_failure(status, text)
            raise Failure(failure.kind, without_key(f"{url}: {failure}", self._key))
        try:
            return parse_json(text)
        except TooComplex as error:
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"the answer from {url} {error}") from None
        except ValueError:
            raise Failure(pb.ERROR_KIND_PROTOCOL, f"{url} did not answer with JSON") from None

    async def ask_if_offered(self, path: str, body: object = None) -> Any:
        """Return the JSON that the route answers with, or None if the server does not have that route.

        Some proxies refuse a route by closing the connection. That is told from an outage by asking for another route.
        """
        with contextlib.suppress(Dropped):
            return await self._ask_unless_refused(path, body)
        await self.fetch("/v1/models")
        with contextlib.suppress(Dropped):
            return await self._ask_unless_refused(path, body)
        return None

    async def _ask_unless_refused(self, path: str, body: object) -> Any:
        try:
            return await self.ask(path, body)
        except Failure as failure:
            if failure.kind in (pb.ERROR_KIND_UNSUPPORTED, pb.ERROR_KIND_PROTOCOL):
                return None
            raise

    async def raw_turn(self, messages: Sequence[Message], output_tokens: int, on_output: OnOutput) -> Reply:
        return await self.send_chat(self.chat_request(messages, output_tokens), Reply(0), on_output)

    async def count_with_tools(self, messages: Sequence[Any], tools: Sequence[Any]) -> int | None:
        """Return the size of a prompt that offers these tools, as `count` does for one that offers none."""
        reply = await self.send_chat(self.chat_request(messages, 1) | {"tools": tools}, Reply(0), lambda _: None)
        if reply.failure:
            raise reply.failure
        return reply.figures.prompt_tokens or None

    async def send_chat(self, body: dict[str, Any], reply: Reply, on_output: OnOutput) -> Reply:
        """Send a chat request, and fill the reply in as the answer arrives. A failure is reported in the reply."""
        for tries in range(1, _RATE_LIMIT_TRIES + 1):
            reply.sent_at = time.monotonic()
            reply.failure = None
            reply.status = None
            response = await self._stream_chat(body, self.stream_type(reply, on_output))
            if response is None or not await _waited_out(response, tries):
                break
            reply.figures.rate_limited = True
        return reply

    async def _stream_chat(self, body: dict[str, Any], stream: ChatStream) -> Response | None:
        response = None
        try:
            async with request(self.endpoint, URL(self.url_of(stream.path)), body, self._key) as response:
                try:
                    async for at, data in response.pieces():
                        stream.status = response.status
                        stream.feed(at, data)
                        if stream.is_cut_off:
                            break
                except BrokenOff:
                    pass  # the stream knows whether it was complete
                stream.status = response.status
        except Failure as failure:
            stream.fail(failure)
        stream.end(time.monotonic())
        return response


async def _waited_out(response: Response, tries: int) -> bool:
    """Wait for as long as a rate limit asks, and return True. Return False if the request is not to be sent again."""
    wait_s = response.retry_after_s
    if wait_s is None or wait_s > _LONGEST_RATE_LIMIT_S or tries == _RATE_LIMIT_TRIES:
        return False
    await asyncio.sleep(wait_s)
    return True
