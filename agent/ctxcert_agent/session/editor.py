"""The editor's side of `contenox acp`. It offers files and a terminal, as an editor does, and grants only reads."""

import asyncio
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ctxcert_agent.callers import acp_messages
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes.child import Child
from ctxcert_agent.wire.loose_json import dig, parse, text_at

# An agent is offered fewer tools by an editor that offers less.
_CAPABILITIES = {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}


class FileRead(NamedTuple):
    """contenox waits for the text of a file."""

    id: Any


class Result(NamedTuple):
    """One of our calls has ended."""

    value: Any
    error: str | None


class Exit(NamedTuple):
    last_words: str


class Editor:
    """Talks JSON-RPC to one contenox process, and reports what needs an answer to `on_event`."""

    def __init__(self, child: Child, on_event: Callable[[FileRead | Result | Exit], None]) -> None:
        self.on_text: Callable[[str], None] = lambda _: None  # gets each piece of text that the user is shown
        self._child = child
        self._on_event = on_event
        self._ids = itertools.count(1)
        self._reading = asyncio.create_task(self._read())

    def initialize(self) -> None:
        self._call("initialize", acp_messages.initialize_params(_CAPABILITIES))

    def new_session(self, project: Path) -> None:
        self._call("session/new", acp_messages.new_session_params(project))

    def prompt(self, session: str, text: str) -> None:
        self._call("session/prompt", acp_messages.prompt_params(session, text))

    def serve(self, read: FileRead, text: str) -> None:
        acp_messages.send(self._child, {"id": read.id, "result": {"content": text}})

    async def close(self) -> None:
        self._reading.cancel()
        await asyncio.wait([self._reading])
        await self._child.stop()

    def _call(self, method: str, params: object) -> None:
        self._child.expect_answer()
        acp_messages.send(self._child, {"id": next(self._ids), "method": method, "params": params})

    async def _read(self) -> None:
        try:
            while line := await self._child.read_line():
                self._receive(parse(line))
        except Failure as failure:
            await self._child.stop()
            self._on_event(Exit(str(failure)))
        else:
            self._on_event(Exit(await self._child.last_words()))

    def _receive(self, message: Any) -> None:
        method = dig(message, "method")
        message_id = dig(message, "id")
        if message_id is None:
            update = dig(message, "params", "update")
            if dig(update, "sessionUpdate") == "agent_message_chunk":
                self.on_text(text_at(update, "content", "text") or "")
        elif method is None:
            error = dig(message, "error")
            self._on_event(Result(dig(message, "result"), str(dig(error, "message")) if error else None))
        elif method == "fs/read_text_file":
            self._on_event(FileRead(message_id))
        else:
            acp_messages.refuse(self._child, message_id)
