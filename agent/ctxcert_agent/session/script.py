"""Leading a contenox agent through a session. The script plays the user, the editor and the model's replies."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.callers.contenox import Contenox
from ctxcert_agent.failure import Failure
from ctxcert_agent.session.dialects import ScriptedCall
from ctxcert_agent.session.editor import Editor, Exit, FileRead, Result
from ctxcert_agent.session.gateway import ChatRequest
from ctxcert_agent.wire.loose_json import dig, text_at

Event = ChatRequest | FileRead | Result | Exit
Wanted = TypeVar("Wanted", ChatRequest, FileRead, Result)
OnRouting = Callable[[ChatRequest], Awaitable[None]]

END_OF_FILE = "# end"
_READ_TOOLS = ("local_fs_read_file", "local_fs.read_file")  # on v1.0.0 and on v0.36
_LABELS = re.compile(r"following labels and nothing else: (.+)")
_MOST_ROUTING_CALLS = 4
_FIRST_NUMBER = 100  # of files and replies, so that all numbers have three digits
_WAIT_LIMIT_S = 120


class Script:
    """One contenox process, and the session that it holds. Raises Failure when the agent leaves the script."""

    def __init__(self, contenox: Contenox, events: asyncio.Queue[Event], project: Path) -> None:
        self._contenox = contenox
        self._events = events
        self._project = project
        self._editor: Editor | None = None
        self._session = ""
        self._files: list[str] = []  # the texts that this session was served
        self._replies = 0
        self._open_read: FileRead | None = None

    @property
    def editor(self) -> Editor:
        assert self._editor, "a session needs a process"
        return self._editor

    @property
    def is_reading(self) -> bool:
        """Whether contenox waits for a file, and not for the user."""
        return self._open_read is not None

    @property
    def next_text(self) -> str:
        """The text of the next reply. No two in a session are alike, so that a late one is not taken for the next."""
        return f"Step {_FIRST_NUMBER + self._replies}."

    @property
    def next_path(self) -> str:
        return f"src/part{_FIRST_NUMBER + len(self._files)}.py"

    async def new_session(self) -> None:
        if self._editor is None:
            self._editor = Editor(await self._contenox.start_agent(), self._events.put_nowait)
            self.editor.initialize()
            await self._expect(Result)
        self._project.mkdir(exist_ok=True)
        self.editor.new_session(self._project)
        self._session = dig((await self._expect(Result)).value, "sessionId")
        self._files = []
        self._replies = 0

    async def close(self) -> None:
        """Stop the process, even in mid-turn. A new session starts another."""
        if self._editor:
            await self._editor.close()
        self._editor = None
        self._open_read = None
        while not self._events.empty():
            self._events.get_nowait()

    async def send(self, text: str, on_routing: OnRouting | None = None) -> ChatRequest:
        """Send the text as the file or the message that contenox waits for. Return its request for an answer.

        A request without tools that comes first is a routing call. It is shown to `on_routing`, and then answered.
        """
        if self._open_read:
            self._files.append(text + END_OF_FILE)
            self.editor.serve(self._open_read, self._files[-1])
            self._open_read = None
        else:
            self.editor.prompt(self._session, text)
        for _ in range(_MOST_ROUTING_CALLS + 1):
            request = await self._expect(ChatRequest)
            if request.tools:
                self._check(request)
                return request
            if on_routing:
                await on_routing(request)
            request.finish(_label_for(request))
        raise _cut("the agent sent no request that offers tools")

    async def answer(self, request: ChatRequest) -> None:
        """Reply with text alone, and wait for the end of the user's turn."""
        request.finish(self.next_text)
        self._replies += 1
        await self._expect(Result)

    async def read(self, request: ChatRequest, path: str | None = None) -> None:
        """Reply with a call that reads a file, and wait until contenox asks the editor for it."""
        path = path or self.next_path
        file = self._project / path
        file.parent.mkdir(exist_ok=True)
        file.touch()  # contenox first looks whether it exists
        call = ScriptedCall(f"call{self._replies:05}", read_tool_of(request), _read_arguments(request, path))
        request.finish(self.next_text, call)
        self._replies += 1
        self._open_read = await self._expect(FileRead)

    def _check(self, request: ChatRequest) -> None:
        """Make sure that a request holds every file whole."""
        results = [text_at(message, "content") or "" for message in request.messages if dig(message, "role") == "tool"]
        missing = [text for text in self._files if not any(text.strip() in result for result in results)]
        if missing:
            raise _cut(f"contenox cut or left out {len(missing)} of the {len(self._files)} files that had been read")

    async def _expect(self, wanted: type[Wanted]) -> Wanted:
        try:
            event = await asyncio.wait_for(self._events.get(), _WAIT_LIMIT_S)
        except TimeoutError:
            raise Failure(pb.ERROR_KIND_CALLER, f"contenox did nothing for {_WAIT_LIMIT_S} s") from None
        if isinstance(event, Exit):
            raise Failure(pb.ERROR_KIND_CALLER, f"contenox acp exited: {event.last_words}")
        if isinstance(event, Result) and event.error:
            raise _cut(f"contenox said: {event.error}")
        if isinstance(event, wanted):
            return event
        if wanted is FileRead:
            raise _cut("the agent did not read a file that a tool call named")
        if wanted is ChatRequest:
            raise _cut("the agent ended its turn without a request that offers tools")
        raise _cut("the agent went on after its answer, which a measured agent must not do")


def read_tool_of(request: ChatRequest) -> str:
    """Return the name of the tool that reads a file. Raises Failure if the agent has none."""
    for name in _READ_TOOLS:
        if name in request.tool_names:
            return name
    raise _cut("the agent has no tool that reads a file; give it the toolset local_fs")


def _read_arguments(request: ChatRequest, path: str) -> dict[str, object]:
    """Return the arguments that read a file whole.

    Without `force`, v1.0.0 says that a file is unchanged, and leaves it out, whenever its list of reads has an error.
    """
    tool = request.tools[request.tool_names.index(read_tool_of(request))]
    if dig(tool, "function", "parameters", "properties", "force"):
        return {"path": path, "force": True}
    return {"path": path}


def _label_for(request: ChatRequest) -> str:
    """Return the answer to a routing call: the route for coding if there is one, and else the first."""
    listed = _LABELS.search(text_at(request.messages, 0, "content") or "")
    labels = listed[1].split(", ") if listed else ["OK"]
    return next((label for label in labels if label.startswith("cod")), labels[0])


def _cut(message: str) -> Failure:
    return Failure(pb.ERROR_KIND_SESSION_CUT, message)
