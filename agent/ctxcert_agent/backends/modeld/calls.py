"""modeld's session calls, and the turns that they add up to. Raw calls and tapped ones are read alike."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.failure import Failure
from ctxcert_agent.wire.loose_json import dig, number_at, text_at
from ctxcert_agent.wire.reply import Output, Reply

SERVICE = "/contenox.transport.v1.Compute/"
SWITCH_REQUIRED = "model_switch_required"
_KINDS = {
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


@dataclass
class Call:
    method: str
    started: float
    request: Any = None
    messages: list[tuple[float, Any]] = field(default_factory=list)
    ended: float | None = None
    error: str | None = None  # the status message, which opens with modeld's token for the cause

    @property
    def response(self) -> Any:
        return self.messages[0][1] if self.messages else None

    @property
    def ms(self) -> float | None:
        return None if self.ended is None else (self.ended - self.started) * 1000


@dataclass
class SessionReply(Reply):
    """With what it takes to ask the session about the turn afterwards."""

    handle: str | None = None
    output_cap: float = 0

    def count_output(self, tokens: float) -> None:
        """There is no finish reason; a turn that reached its cap was stopped by it."""
        self.report(completion_tokens=tokens)
        self.figures.ending = pb.ENDING_LENGTH if tokens >= self.output_cap else pb.ENDING_STOP


def failure_of(error: str) -> Failure:
    kind = _KINDS.get(error.partition(": ")[0], pb.ERROR_KIND_BACKEND)
    if kind == pb.ERROR_KIND_BACKEND and re.search(r"out of memory|failed to allocate", error, re.I):
        kind = pb.ERROR_KIND_OUT_OF_MEMORY
    return Failure(kind, f"modeld said: {error}")


def outputs_of(at: float, message: Any) -> list[Output]:
    pieces = ((text_at(message, "thinking"), True), (text_at(message, "text"), False))
    return [Output(at, text, thinking) for text, thinking in pieces if text]


def read_turns(calls: Iterable[Call]) -> list[Reply]:
    replies: list[Reply] = []
    reply: SessionReply | None = None
    for call in calls:
        read = _READERS.get(call.method)
        if read is None or (call.error or "").startswith((SWITCH_REQUIRED, "model_not_active")):
            continue  # contenox answers those by loading the model
        if reply is None:
            reply = SessionReply(call.started, request="(no prompt)")
            replies.append(reply)
        read(reply, call)
        if call.error:
            reply.failure = reply.failure or failure_of(call.error)
        if call.method == "Decode" or reply.failure:
            reply = None
    return replies


def _open(reply: SessionReply, call: Call) -> None:
    reply.report(load_ms=reply.figures.load_ms + (call.ms or 0))


def _prefix(reply: SessionReply, call: Call) -> None:
    reply.request = text_at(call.request, "prefix", "Text") or reply.request
    reply.handle = text_at(call.request, "handle")
    reply.report(
        ensure_prefix_ms=call.ms,
        stable_tokens=number_at(call.response, "PrefixTokens"),
        reused_tokens=number_at(call.response, "ReusedTokens"),
        prefilled_tokens=number_at(call.response, "PrefilledTokens"),
        dropped_tokens=number_at(call.response, "DroppedTokens"),
    )


def _suffix(reply: SessionReply, call: Call) -> None:
    figures = reply.figures
    suffix, kept = number_at(call.response, "SuffixTokens"), number_at(call.response, "PrefixTokens")
    # Only what is still resident is attended to. Beyond the hot window the rest is evicted without an error.
    resident = number_at(call.response, "ResidentTokens")
    reply.report(prefill_suffix_ms=call.ms, suffix_tokens=suffix, prompt_tokens=resident)
    if suffix is not None and figures.HasField("prefilled_tokens"):
        reply.report(prefilled_tokens=figures.prefilled_tokens + suffix)
    if kept is not None and figures.HasField("reused_tokens"):
        reply.report(reused_tokens=min(figures.reused_tokens, kept))  # this phase can throw the prefix away


def _decode(reply: SessionReply, call: Call) -> None:
    for at, message in call.messages:
        reply.outputs += outputs_of(at, message)
        if error := dig(message, "error"):  # inside the stream, with status OK
            reply.failure = failure_of(f"{dig(message, 'error_token') or 'error'}: {error}")
    reply.output_cap = number_at(call.request, "config", "MaxTokens") or 0
    if call.ended is not None and not call.error:
        reply.report(decode_ms=call.ms)
        reply.count_output(len(call.messages))  # a lower bound, until the session is asked


_READERS = {
    "OpenSession": _open,
    "LoadModel": _open,
    "EnsurePrefix": _prefix,
    "PrefillSuffix": _suffix,
    "Decode": _decode,
}
