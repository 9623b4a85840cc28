"""The caller of the agent workload. It plays a session up to the measured turn, and sends that turn to the backend."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.http import HttpBackend
from ctxcert_agent.session.dialects import Dialect
from ctxcert_agent.session.gateway import ChatRequest, tool_name
from ctxcert_agent.session.layout import EARLIER_REQUEST, STEPS_PER_REQUEST, Layout
from ctxcert_agent.session.requests import with_nonce
from ctxcert_agent.session.script import END_OF_FILE, Script
from ctxcert_agent.session.sizes import Sizes
from ctxcert_agent.session.tool_faults import is_unparsed_call, with_tool_advice
from ctxcert_agent.wire.filler import from_first_content
from ctxcert_agent.wire.reply import OnOutput, Output, Reply

READ_REQUEST = "Read {path}, and explain every function in it, in detail."
NO_TOOL = "Use no tool.\n\n"

Outcome: TypeAlias = pb.ToolOutcome.ValueType


@dataclass(frozen=True, kw_only=True)
class Cue:
    """How the next turns are played."""

    starts_with_file: bool = False  # a new conversation begins with a tool's result, and not with the user's message
    preface: str = NO_TOOL  # of the user's message
    routed: bool = False  # the backend also gets the routing call
    steady_tools: bool = False  # the tools keep their last order, so that the cache serves a turn that is not timed
    then_reads: bool = False  # the scripted reply reads a file, unless a trial has ended
    path: str | None = None  # of that file
    outcome_of: Callable[[Reply, ChatRequest], Outcome | None] | None = None  # for a trial; None if it goes on


class _Shown:
    """Reports the model's output at the times at which contenox shows the scripted text that stands in for it."""

    def __init__(self, reply: Reply, on_output: OnOutput) -> None:
        self._reply = reply
        self._on_output = on_output
        self._count = 0
        self._first_at: float | None = None

    def flush(self) -> None:
        """Report the output so far. Nothing of it was seen before the first time that this was called."""
        self._first_at = self._first_at or time.monotonic()
        for output in self._reply.outputs[self._count :]:
            self._on_output(replace(output, at=max(output.at, self._first_at)))
        self._count = len(self._reply.outputs)


class AgentCaller:
    """Sends turns through a contenox agent. The stable context is what the agent has read earlier in the session."""

    kind: ClassVar[pb.Caller.ValueType] = pb.CALLER_ACP

    def __init__(self, *, script: Script, backend: HttpBackend, dialect: Dialect, sizes: Sizes, layout: Layout) -> None:
        self.cue = Cue()
        self._script = script
        self._backend = backend
        self._dialect = dialect
        self._sizes = sizes
        self._layout = layout
        self._nonce = ""
        self._files: list[str] = []
        self._output_tokens = 0
        self._tool_order: dict[str, int] = {}  # of the last request that the backend got
        self._replies: list[Reply] = []

    async def open(self, stable: str, output_tokens: int) -> None:
        nonce_line, _, body = stable.partition("\n\n")
        self._nonce = nonce_line.removeprefix("# ")
        self._files = self._layout.files(body.removesuffix(END_OF_FILE))
        self._output_tokens = output_tokens

    async def new_conversation(self) -> None:
        """Play the earlier part of the session in a new one. The backend takes no part in that."""
        script = self._script
        await script.new_session()
        for start in range(0, len(self._files), STEPS_PER_REQUEST):
            request = await script.send(EARLIER_REQUEST)
            for text in self._files[start : start + STEPS_PER_REQUEST]:
                await script.read(request)
                request = await script.send(text)
            await script.answer(request)
        if self.cue.starts_with_file:
            await script.read(await script.send(READ_REQUEST.format(path=script.next_path)))

    async def turn(self, text: str, on_output: OnOutput) -> None:
        script = self._script
        cue = self.cue
        reply = self._new_reply()
        shown = _Shown(reply, on_output)

        async def on_routing(request: ChatRequest) -> None:
            await self._route(request, reply)

        text = f"{text}\n" if script.is_reading else cue.preface + text
        request = await script.send(text, on_routing if cue.routed else None)
        await self._ask_model(request, reply, shown)
        outcome = self._outcome(request, reply)
        if outcome:
            reply.figures.agent.outcome = outcome
        trial_has_ended = outcome and cue.outcome_of
        if cue.then_reads and not trial_has_ended:
            await script.read(request, cue.path)
        else:
            await script.answer(request)
        shown.flush()

    def take_replies(self) -> list[Reply]:
        replies = self._replies
        self._replies = []
        return replies

    async def close(self) -> None:
        await self._script.close()

    def _new_reply(self) -> Reply:
        """Return the turn's reply before anything is sent, so that a cancelled turn has its figures too."""
        sizes = self._sizes
        agent = pb.AgentTurn(
            fixed_tokens=sizes.fixed_tokens,
            tool_tokens=sizes.tool_tokens,
            tools=sizes.tools,
            stock=self._backend.target.agent is None,
            is_tool_step=self._script.is_reading,
        )
        reply = Reply(time.monotonic(), figures=pb.Sample(agent=agent, template_tokens=sizes.opening_tokens))
        self._replies.append(reply)
        return reply

    async def _route(self, request: ChatRequest, reply: Reply) -> None:
        """Have the backend answer a routing call, and add what that cost to the turn's reply."""
        figures = reply.figures
        body = self._dialect.measured(with_nonce(request.body, self._nonce, tools=()), self._output_tokens)
        routing = Reply(time.monotonic())
        try:
            await self._backend.send_chat(body, routing, lambda _: None)
        finally:
            figures.routing_ms += (time.monotonic() - routing.sent_at) * 1000
        if routing.failure:
            raise routing.failure
        if routing.figures.HasField("prompt_tokens"):
            figures.routing_tokens += routing.figures.prompt_tokens
        if routing.figures.HasField("reused_tokens"):
            figures.routing_reused_tokens += routing.figures.reused_tokens
        if routing.figures.HasField("load_ms"):
            figures.load_ms += routing.figures.load_ms

    async def _ask_model(self, request: ChatRequest, reply: Reply, shown: _Shown) -> None:
        """Send the request to the backend. When the model begins its answer, contenox gets the scripted text."""
        script = self._script
        scripted_text = script.next_text
        figures = reply.figures
        figures.agent.unstreamed = not request.is_streamed
        last_order = self._tool_order
        tools = self._tools_for(request)
        is_same_tools = self._tool_order.keys() == last_order.keys()
        figures.agent.tools_reordered = is_same_tools and self._tool_order != last_order
        routing_load_ms = figures.load_ms
        figures.ClearField("load_ms")

        def on_model_output(_: Output) -> None:
            if not request.has_begun and from_first_content(reply.outputs):
                request.begin(scripted_text)

        def on_text(text: str) -> None:
            if scripted_text in text:
                shown.flush()

        script.editor.on_text = on_text
        body = with_nonce(request.body, self._nonce, tools)
        reply.request = self._nonce  # from here on, other users can tell that it has been sent
        await self._backend.send_chat(self._dialect.measured(body, self._output_tokens), reply, on_model_output)
        if routing_load_ms:
            figures.load_ms += routing_load_ms
        if reply.calls:
            _note_calls(reply)

    def _tools_for(self, request: ChatRequest) -> list[Any]:
        tools = request.tools
        if self.cue.steady_tools:
            tools = sorted(tools, key=lambda tool: self._tool_order.get(tool_name(tool), 0))
        self._tool_order = {tool_name(tool): position for position, tool in enumerate(tools)}
        return tools

    def _outcome(self, request: ChatRequest, reply: Reply) -> Outcome | None:
        """Return how the turn ends a trial, if it does. Raises the Failure of a turn that the backend failed.

        A call that the server cannot parse is the model's fault in any turn, or that of our output cap.
        """
        outcome_of = self.cue.outcome_of
        if reply.failure is None:
            return outcome_of(reply, request) if outcome_of else None
        if is_unparsed_call(reply.failure):
            reply.failure = None
            reply.figures.ending = pb.ENDING_STOP
            return pb.TOOL_OUTCOME_MARKUP
        reply.failure = with_tool_advice(reply.failure, self._backend)
        raise reply.failure


def _note_calls(reply: Reply) -> None:
    """Count a reply's calls. Servers hold a call back until it parses, so their own clock gives its pace."""
    figures = reply.figures
    figures.agent.calls = len(reply.calls)
    if figures.decode_ms and figures.completion_tokens:
        figures.decode_ms_per_token = figures.decode_ms / figures.completion_tokens
        figures.streamed_ms = figures.decode_ms
