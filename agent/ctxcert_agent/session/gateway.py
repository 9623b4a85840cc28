"""The server that a contenox agent takes for its backend.

Nothing that the model writes passes through it. Every reply that contenox gets is written by the script, so the model
can make contenox run no tool, whichever tools the agent has and whatever contenox's own policies allow.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Self

from aiohttp import web

from ctxcert import limits
from ctxcert_agent.backends.http import HttpBackend
from ctxcert_agent.failure import Failure
from ctxcert_agent.session.dialects import DIALECTS, Body, Dialect, ScriptedCall
from ctxcert_agent.wire.loose_json import list_at, parse, text_at

_LISTINGS = ("/v1/models", "/api/tags", "/api/show", "/api/version")  # these change nothing, and are passed on


class ChatRequest:
    """A request from contenox that waits for its scripted reply."""

    def __init__(self, body: Body, dialect: Dialect) -> None:
        self.body = body
        self.messages: list[Any] = list_at(body, "messages")
        self.tools: list[Any] = list_at(body, "tools")
        self.tool_names = [tool_name(tool) for tool in self.tools]
        self.is_streamed = bool(body.get("stream", dialect.streams_by_default))
        self.frames: asyncio.Queue[bytes | None] = asyncio.Queue()  # None ends the reply
        self._dialect = dialect
        self.has_begun = False

    def begin(self, text: str) -> None:
        """Send the reply's text ahead of its end, if contenox takes a stream. A second call does nothing."""
        if self.is_streamed and not self.has_begun:
            self.frames.put_nowait(self._dialect.opening(text))
        self.has_begun = True

    def finish(self, text: str, call: ScriptedCall | None = None) -> None:
        self.begin(text)
        self.frames.put_nowait(self._dialect.ending(call) if self.is_streamed else self._dialect.whole(text, call))
        self.frames.put_nowait(None)


def tool_name(tool: Any) -> str:
    return text_at(tool, "function", "name") or ""


async def _body_of(request: web.Request) -> Body:
    body = parse(await request.read())
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="The request is not a JSON object within ctxcert's limits.")
    return body


class Gateway:
    """Listens on loopback, under a path that only our contenox knows, and hands each chat request to `on_request`."""

    def __init__(self, backend: HttpBackend, on_request: Callable[[ChatRequest], None]) -> None:
        self._backend = backend
        self._on_request = on_request
        self._last_listings: dict[tuple[str, str], str] = {}  # by the request's path and body
        self.dialect = DIALECTS[backend.route("").type]

    async def __aenter__(self) -> Self:
        secret = secrets.token_hex(16)
        app = web.Application(client_max_size=limits.REQUEST_BYTES)
        app.router.add_route("*", f"/{secret}/{{rest:.*}}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        host, port = self._runner.addresses[0]
        self.address = f"{host}:{port}/{secret}"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.path.endswith(self._backend.stream_type.path):
            return await self._chat(request)
        for path in _LISTINGS:
            if request.path.endswith(path):
                return await self._listing(path, await _body_of(request) if request.can_read_body else None)
        raise web.HTTPNotFound

    async def _listing(self, path: str, body: object) -> web.Response:
        """Pass a listing on. If the backend now fails one that it has given, contenox gets the earlier answer.

        contenox would otherwise end the session, which looks like a cut one. The next turn shows the real trouble.
        """
        try:
            status, text = await self._backend.fetch(path, body)
        except Failure as failure:
            status, text = HTTPStatus.BAD_GATEWAY, str(failure)
        key = (path, repr(body))
        if status == HTTPStatus.OK:
            self._last_listings[key] = text
        elif key in self._last_listings:
            status, text = HTTPStatus.OK, self._last_listings[key]
        return web.Response(status=status, text=text, content_type="application/json")

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        chat = ChatRequest(await _body_of(request), self.dialect)
        self._on_request(chat)
        response = web.StreamResponse()
        response.content_type = self.dialect.content_type if chat.is_streamed else "application/json"
        with contextlib.suppress(ConnectionError):  # contenox is killed when a turn is cancelled
            await response.prepare(request)
            while frame := await chat.frames.get():
                await response.write(frame)
        return response
