"""Taking one turn, and noting what the caller, the wire and the driver saw of it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from google.protobuf.timestamp_pb2 import Timestamp

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.hardware_pb2 import DeviceReading
from ctxcert.v1.policy_pb2 import Budget
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.callers.base import Caller
from ctxcert_agent.failure import Failure, ToolsRefused
from ctxcert_agent.hardware.readings import Monitor
from ctxcert_agent.wire.filler import ContentWatch
from ctxcert_agent.wire.reply import Message, Output, Reply
from ctxcert_agent.worker.reasoning import ReasoningDetector, shows_reasoning
from ctxcert_agent.workload.token_counter import SizedText

_STATUS_LAG_S = 0.25  # for so long a backend may still report our own turn as work in progress
# A tier begins with one of these. They differ from the turns of the tier below in nothing but their size.
_FIRST_LONG_TURNS = (pb.TURN_KIND_COLD, pb.TURN_KIND_PRIME, pb.TURN_KIND_PROBE)
_SHORT_TURN_LIMIT_S = 30


@dataclass(frozen=True)
class Turn:
    """A message to send, and what it is for."""

    kind: pb.TurnKind.ValueType
    message: SizedText
    history_turn: int = 0  # its position in a conversation, from 1
    past_tokens: int = 0  # of the conversation that it continues; with 0 it starts a new one
    frame_tokens: int = 0  # what its caller puts before the message in this turn alone
    probe: pb.Probe | None = None  # the question, without an answer
    load_ms: float | None = None  # of a load that happened before the turn
    planned_new_tokens: int | None = None  # the size of new text that its step asked for
    pause_s: float = 0  # for so long before it, nothing is asked of the backend
    is_arrival: bool = False  # it brings a whole new context beside the warm turns of other users

    @property
    def tokens(self) -> int:
        """The size of all that follows the stable context."""
        return self.past_tokens + self.frame_tokens + self.message.tokens


@dataclass(frozen=True)
class CallerView:
    """A turn as the caller's user saw it."""

    started_at: Timestamp
    started: float  # time.monotonic()
    turn_ms: float
    outputs: list[Output]
    cancelled: bool  # at its cutoff
    failure: Failure | None


class SentTurn(NamedTuple):
    """A turn that has ended, before anything has been worked out."""

    turn: Turn
    cutoff: Budget
    nonce: str
    caller_view: CallerView
    replies: list[Reply]  # all of its exchanges with the backend


@dataclass(frozen=True)
class Observation:
    """Everything that was found out about one turn."""

    caller_view: CallerView
    reply: Reply | None  # the exchange with the backend that answered it
    reading: DeviceReading
    model_was_loaded: bool
    failure: Failure | None  # the cause to report, whoever noticed it
    backend_state: pb.Sample  # the window, the placement, any disturbance, and whether the model reasoned
    unmarked_thought: bool  # the output is all reasoning, which the template opened and the model did not close


async def take_turn(
    turn: Turn,
    cutoff: Budget,
    *,
    caller: Caller,
    nonce: str,
    backend: Backend,
    monitor: Monitor,
    reasoning: ReasoningDetector,
) -> Observation:
    """Send a turn on the caller's open stable context, which has this nonce, and return what was observed."""
    caller.take_replies()  # whatever start-up asked of the backend is no part of this turn
    model_was_loaded = await backend.is_loaded()
    monitor.begin()
    caller_view = await send(caller, turn.message.text, cutoff)
    reading = await end_reading(monitor, backend, model_was_loaded)
    sent = SentTurn(turn, cutoff, nonce, caller_view, caller.take_replies())
    return await observe(sent, reading, model_was_loaded, backend=backend, reasoning=reasoning)


async def end_reading(monitor: Monitor, backend: Backend, model_was_loaded: bool) -> DeviceReading:
    """Return the driver's reading of what has just been sent."""
    reading = monitor.end()
    if not model_was_loaded:
        with contextlib.suppress(Failure):
            if pids := await backend.holder_pids():  # the reading was of a process that has ended
                monitor.follow(pids)
                reading = DeviceReading()
    return reading


async def observe(
    sent: SentTurn,
    reading: DeviceReading,
    model_was_loaded: bool,
    *,
    backend: Backend,
    reasoning: ReasoningDetector,
    reads_state: bool = True,
) -> Observation:
    """Return what a turn that has ended shows. Without `reads_state`, the backend's state is left to the caller."""
    turn, cutoff, nonce, caller_view, replies = sent
    reply = _reply_with_nonce(replies, nonce)
    if reply:
        with contextlib.suppress(Failure):
            await backend.settle(reply)
    failure = _failure_to_report(turn, caller_view, _without_rate_limits(replies, reply), reply)
    if failure and await _was_refused_for_its_size(turn, failure, backend):
        failure = Failure(pb.ERROR_KIND_OVERFLOW, f"{failure}, and took a short prompt")

    backend_state = pb.Sample()
    unmarked_thought = False
    if reply and not failure and not caller_view.cancelled:  # after a cancelled turn the backend is still busy with it
        if reads_state:
            backend_state = await read_backend_state(backend)
        unmarked_thought = await reasoning.is_unmarked_thought(reply, turn.kind, cutoff.turn_ms)
    reasoned = shows_reasoning(reply, turn.kind) if reply else None
    backend_state.MergeFrom(pb.Sample(think=backend.think, reasoned=unmarked_thought or reasoned))
    return Observation(
        caller_view=caller_view,
        reply=reply,
        reading=reading,
        model_was_loaded=model_was_loaded,
        failure=failure,
        backend_state=backend_state,
        unmarked_thought=unmarked_thought,
    )


async def send(caller: Caller, text: str, cutoff: Budget, on_content: Callable[[], None] = lambda: None) -> CallerView:
    """Send the text and time the answer. Give up when the first output or the whole turn is past the cutoff."""
    outputs: list[Output] = []
    watch = ContentWatch()
    content_has_come = False
    cancelled = False
    failure = None
    first_limit_ms = min(cutoff.first_output_ms, cutoff.turn_ms)
    started_at = Timestamp()
    started_at.GetCurrentTime()
    started = time.monotonic()
    try:
        async with asyncio.timeout_at(started + first_limit_ms / 1000) as deadline:

            def on_output(output: Output) -> None:
                nonlocal content_has_come
                outputs.append(output)
                if not content_has_come and not deadline.expired() and watch.sees_content(output):
                    content_has_come = True
                    deadline.reschedule(started + cutoff.turn_ms / 1000)
                    on_content()

            await caller.turn(text, on_output)
    except TimeoutError:
        cancelled = True
    except Failure as caught:
        failure = caught
    turn_ms = (time.monotonic() - started) * 1000
    return CallerView(
        started_at=started_at,
        started=started,
        turn_ms=turn_ms,
        outputs=outputs,
        cancelled=cancelled,
        failure=failure,
    )


def _reply_with_nonce(replies: list[Reply], nonce: str) -> Reply | None:
    """Return the last exchange that carried our stable context. A chain may call the model for other things too."""
    for reply in reversed(replies):
        if not reply.request or nonce in reply.request:
            return reply
    return None


def _without_rate_limits(replies: list[Reply], reply: Reply | None) -> list[Reply]:
    """Leave out the answers of 429 that the caller waited out, and mark the reply that it then got."""
    others = [each for each in replies if each.status != HTTPStatus.TOO_MANY_REQUESTS]
    if reply is None or reply.failure or len(others) == len(replies):
        return replies
    reply.figures.rate_limited = True
    return others


async def _was_refused_for_its_size(turn: Turn, failure: Failure, backend: Backend) -> bool:
    """Return whether a refusal in words that we do not know is an overflow: the backend still takes a short prompt."""
    if (
        failure.kind != pb.ERROR_KIND_UNSUPPORTED
        or turn.kind not in _FIRST_LONG_TURNS
        or isinstance(failure, ToolsRefused)
    ):
        return False
    short_prompt = [Message(role="system", content="?"), Message(role="user", content="?")]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SHORT_TURN_LIMIT_S):
            return (await backend.raw_turn(short_prompt, 1, lambda _: None)).failure is None
    return False


def _failure_to_report(
    turn: Turn, caller_view: CallerView, replies: list[Reply], reply: Reply | None
) -> Failure | None:
    """Return why the turn failed, or None if it was answered or cancelled."""
    # The backend's own error comes first: contenox hides some, and repeats a failed request once.
    for each in replies:
        if each.failure:
            return each.failure

    failure = caller_view.failure
    if failure is None:
        backend_finished = reply is not None and reply.figures.ending != pb.ENDING_UNSPECIFIED
        if backend_finished or caller_view.cancelled:
            return None
        failure = Failure(pb.ERROR_KIND_CALLER, "the turn ended, but the backend did not finish an answer to it")
    if failure.kind == pb.ERROR_KIND_CALLER and turn.kind == pb.TURN_KIND_LOAD and not replies:
        # The smallest turn did not even reach the backend, so no tier is to blame.
        return Failure(pb.ERROR_KIND_SETUP, str(failure))
    return failure


async def read_backend_state(backend: Backend) -> pb.Sample:
    """Return what the backend says about itself after a turn, and whether it is serving someone else."""
    state = pb.Sample()
    # A backend that is gone by now has still served this turn; the next one will find out.
    with contextlib.suppress(Failure):
        state.MergeFrom(await backend.observe())
        if await backend.is_busy():
            await asyncio.sleep(_STATUS_LAG_S)
            if await backend.is_busy():
                state.disturbance = "the backend was serving another client"
    return state
