"""Taking one turn, and putting what the caller, the wire and the driver saw into one sample."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

from ctxcert.messages import measured
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Budget
from ctxcert_agent.backends.base import Backend
from ctxcert_agent.callers.base import Caller
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware.readings import Monitor
from ctxcert_agent.wire.reply import Output, Reply, answer_of, ms_per_token, with_thinking_marked


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int  # what it adds to the next prompt: templates drop the reasoning


async def take_turn(
    caller: Caller, backend: Backend, monitor: Monitor, sample: pb.Sample, text: str, cutoff: Budget
) -> Answer:
    """`sample` says what the turn is, and comes back filled in."""
    seen, failure = list[Output](), None
    caller.exchanges()  # whatever start-up asked of the backend is no part of this turn
    was_loaded, planned_load_ms = await backend.is_loaded(), measured(sample, "load_ms")
    monitor.begin()
    sample.started_at.GetCurrentTime()
    started = time.monotonic()
    cancelled = False
    try:
        async with asyncio.timeout_at(started + min(cutoff.first_output_ms, cutoff.turn_ms) / 1000) as deadline:

            def on_output(output: Output) -> None:
                if not seen and not deadline.expired():
                    deadline.reschedule(started + cutoff.turn_ms / 1000)
                seen.append(output)

            await caller.turn(text, on_output)
    except TimeoutError:
        cancelled = True
    except Failure as caught:
        failure = caught
    sample.turn_ms = (time.monotonic() - started) * 1000
    sample.reading.CopyFrom(monitor.end())

    exchanges = caller.exchanges()
    reply = _reply_to_this_turn(exchanges, sample.nonce)
    if reply:
        with contextlib.suppress(Failure):
            await backend.settle(reply)
    answer = fill_in(sample, started, seen, reply)
    if was_loaded:  # backends report a load time even for a model that was resident
        sample.ClearField("load_ms")
        sample.MergeFrom(pb.Sample(load_ms=planned_load_ms))
    # The backend's own error comes first: contenox hides some, and repeats a failed request once.
    failure = next((exchange.failure for exchange in exchanges if exchange.failure), failure)
    if not failure and not cancelled and not sample.ending:
        failure = Failure(pb.ERROR_KIND_CALLER, "the turn ended, but the backend did not finish an answer to it")
    if failure and failure.kind == pb.ERROR_KIND_CALLER and sample.kind == pb.TURN_KIND_LOAD and not exchanges:
        failure.kind = pb.ERROR_KIND_SETUP  # the smallest turn did not even reach the backend; no tier is to blame
    if failure:
        sample.ending = pb.ENDING_ERROR
        sample.error.CopyFrom(failure.as_error())
    elif cancelled:
        sample.ending = pb.ENDING_CANCELLED
    if not failure:
        await _add_aftermath(sample, backend)
    return Answer(answer, _answer_tokens(sample, reply))


def _reply_to_this_turn(exchanges: list[Reply], nonce: str) -> Reply | None:
    """A chain may call the model for other things too; the answer is the last call with our stable context."""
    return next((reply for reply in reversed(exchanges) if not reply.request or nonce in reply.request), None)


def _add_wire(sample: pb.Sample, reply: Reply) -> None:
    sample.MergeFrom(reply.figures)
    outputs = reply.outputs
    if sample.HasField("prompt_tokens"):
        if not sample.HasField("suffix_tokens") and sample.prompt_tokens >= sample.stable_tokens:
            sample.suffix_tokens = sample.prompt_tokens - sample.stable_tokens
        if sample.HasField("reused_tokens") and not sample.HasField("prefilled_tokens"):
            sample.prefilled_tokens = max(0, sample.prompt_tokens - sample.reused_tokens)
    if not outputs:
        return
    if not sample.HasField("prefill_ms"):
        sample.prefill_ms = max(0, (outputs[0].at - reply.sent_at) * 1000 - sample.load_ms)
    if not sample.HasField("decode_ms") and len(outputs) > 1:
        sample.decode_ms = (outputs[-1].at - outputs[0].at) * 1000
    if (per_token := ms_per_token(outputs, sample.completion_tokens)) is not None:
        # A server or proxy that sends its output in a burst is no faster than its own clock says.
        sample.decode_ms_per_token = max(per_token, reply.figures.decode_ms / sample.completion_tokens)
    outputs = with_thinking_marked(outputs)
    sample.ended_while_thinking = outputs[0].thinking and not answer_of(outputs).strip()


def fill_in(sample: pb.Sample, started: float, seen: list[Output], reply: Reply | None) -> str:
    """Add the wire's figures and the caller's times. Gives the answer that the caller saw."""
    if reply:
        _add_wire(sample, reply)
    if reply and reply.outputs:  # what a chain's earlier calls showed the user is not this answer
        seen = [output for output in seen if output.at >= reply.outputs[0].at]
    seen = with_thinking_marked(seen)
    if seen:
        sample.first_output_ms = (seen[0].at - started) * 1000
    if answer := next((output for output in seen if not output.thinking), None):
        sample.first_answer_ms = (answer.at - started) * 1000
    return answer_of(seen)


async def _add_aftermath(sample: pb.Sample, backend: Backend) -> None:
    if sample.ending == pb.ENDING_CANCELLED:
        return  # the backend is still busy with this very turn
    # A backend that is gone by now has still served this turn; the next one will find out.
    with contextlib.suppress(Failure):
        sample.MergeFrom(await backend.observe())
        if await backend.is_busy():
            await asyncio.sleep(0.25)  # its status may lag behind our own turn
            if await backend.is_busy():
                sample.disturbance = "the backend was serving another client"


def _answer_tokens(sample: pb.Sample, reply: Reply | None) -> int:
    written = sum(len(output.text) for output in reply.outputs) if reply else 0
    if not reply or not written:
        return 0
    return round((sample.completion_tokens or sample.output_cap_tokens) * len(answer_of(reply.outputs)) / written)
