"""modeld's session calls, and the turns that they add up to. Raw calls and tapped ones are read alike."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.loose_json import dig, number_at, text_at
from ctxcert_agent.wire.reply import Output, Reply

SERVICE = "/contenox.transport.v1.Compute/"
SWITCH_REQUIRED = "model_switch_required"
_ERROR_KINDS = {
    "context_overflow": pb.ERROR_KIND_OVERFLOW,
    "insufficient_memory": pb.ERROR_KIND_OUT_OF_MEMORY,
    "model_busy": pb.ERROR_KIND_BUSY,
    "device_busy": pb.ERROR_KIND_BUSY,
    SWITCH_REQUIRED: pb.ERROR_KIND_BUSY,
    "slot_generation_stale": pb.ERROR_KIND_BUSY,
    "stale_fence": pb.ERROR_KIND_UNREACHABLE,  # the daemon that we knew is gone
    "unsupported_feature": pb.ERROR_KIND_UNSUPPORTED,
    "model_not_found": pb.ERROR_KIND_SETUP,
    "digest_mismatch": pb.ERROR_KIND_SETUP,
    "backend_mismatch": pb.ERROR_KIND_SETUP,
}
# contenox answers these errors by loading the model, so they do not end a turn.
_NEEDS_LOAD = (SWITCH_REQUIRED, "model_not_active")
_OUT_OF_MEMORY = re.compile(r"out of memory|failed to allocate", re.IGNORECASE)


class TimedMessage(NamedTuple):
    at: float
    body: Any


@dataclass
class Call:
    """One gRPC call, with the messages that modeld sent back."""

    method: str
    started: float
    request: Any = None
    messages: list[TimedMessage] = field(default_factory=list)
    ended: float | None = None
    error: str | None = None  # the status message, which starts with modeld's token for the cause

    @property
    def response(self) -> Any:
        return self.messages[0].body if self.messages else None

    @property
    def duration_ms(self) -> float | None:
        return None if self.ended is None else (self.ended - self.started) * 1000

    def failed_with(self, *tokens: str) -> bool:
        """Return whether modeld refused the call for one of these causes."""
        return (self.error or "").startswith(tokens)


@dataclass
class SessionReply(Reply):
    """A reply that holds what is needed to ask the session about the turn afterwards."""

    handle: str | None = None
    output_cap: float = 0

    def count_output(self, tokens: float) -> None:
        """Record the output's size and ending. modeld gives no finish reason, so reaching the cap stands for one."""
        self.report(completion_tokens=tokens)
        self.figures.ending = pb.ENDING_LENGTH if tokens >= self.output_cap else pb.ENDING_STOP


def failure_of(error: str) -> Failure:
    """Return the failure that one of modeld's error messages stands for."""
    token, _, _ = error.partition(": ")
    kind = _ERROR_KINDS.get(token, pb.ERROR_KIND_BACKEND)
    if kind == pb.ERROR_KIND_BACKEND and _OUT_OF_MEMORY.search(error):
        kind = pb.ERROR_KIND_OUT_OF_MEMORY
    return Failure(kind, f"modeld said: {error}")


def outputs_of(at: float, message: Any) -> list[Output]:
    """Return the thinking and the text in one message of a Decode stream."""
    outputs = []
    if thinking := text_at(message, "thinking"):
        outputs.append(Output(at, thinking, thinking=True))
    if text := text_at(message, "text"):
        outputs.append(Output(at, text, thinking=False))
    return outputs


def read_turns(calls: Iterable[Call]) -> list[Reply]:
    """Group calls into turns, and return a reply for each. A turn ends with its Decode, or with an error."""
    replies: list[Reply] = []
    reply: SessionReply | None = None
    for call in calls:
        read = _READERS.get(call.method)
        if read is None or call.failed_with(*_NEEDS_LOAD):
            continue
        if reply is None:
            reply = SessionReply(call.started, request="(no prompt)")
            replies.append(reply)
        read(reply, call)
        if call.error and not reply.failure:
            reply.failure = failure_of(call.error)
        if call.method == "Decode" or reply.failure:
            reply = None
    return replies


def _read_load(reply: SessionReply, call: Call) -> None:
    reply.report(load_ms=reply.figures.load_ms + (call.duration_ms or 0))


def _read_prefix(reply: SessionReply, call: Call) -> None:
    reply.request = text_at(call.request, "prefix", "Text") or reply.request
    reply.handle = text_at(call.request, "handle")
    reply.report(
        ensure_prefix_ms=call.duration_ms,
        stable_tokens=number_at(call.response, "PrefixTokens"),
        reused_tokens=number_at(call.response, "ReusedTokens"),
        prefilled_tokens=number_at(call.response, "PrefilledTokens"),
        dropped_tokens=number_at(call.response, "DroppedTokens"),
    )


def _read_suffix(reply: SessionReply, call: Call) -> None:
    figures = reply.figures
    suffix_tokens = number_at(call.response, "SuffixTokens")
    kept_prefix_tokens = number_at(call.response, "PrefixTokens")
    # The model attends only to what is still resident. What does not fit the hot window is evicted without an error.
    resident_tokens = number_at(call.response, "ResidentTokens")
    reply.report(prefill_suffix_ms=call.duration_ms, suffix_tokens=suffix_tokens, prompt_tokens=resident_tokens)
    if suffix_tokens is not None and figures.HasField("prefilled_tokens"):
        reply.report(prefilled_tokens=figures.prefilled_tokens + suffix_tokens)
    if kept_prefix_tokens is not None and figures.HasField("reused_tokens"):
        # This phase can throw the prefix away.
        reply.report(reused_tokens=min(figures.reused_tokens, kept_prefix_tokens))


def _read_decode(reply: SessionReply, call: Call) -> None:
    for at, message in call.messages:
        reply.outputs += outputs_of(at, message)
        if error := dig(message, "error"):  # it comes inside the stream, and the call's status is OK
            token = dig(message, "error_token") or "error"
            reply.failure = failure_of(f"{token}: {error}")
    reply.output_cap = number_at(call.request, "config", "MaxTokens") or 0
    if call.ended is not None and not call.error:
        reply.report(decode_ms=call.duration_ms)
        reply.count_output(len(call.messages))  # a lower bound, until the session is asked


_READERS = {
    "OpenSession": _read_load,
    "LoadModel": _read_load,
    "EnsurePrefix": _read_prefix,
    "PrefillSuffix": _read_suffix,
    "Decode": _read_decode,
}
