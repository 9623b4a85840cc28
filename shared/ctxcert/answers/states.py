"""Changing an answer's state as its record ages or ends, in the same words wherever it is served.

No function here changes the answer that it is given.
"""

import math
from collections.abc import Sequence
from datetime import UTC, datetime

from ctxcert.answers.lifecycle import claim_of, has_expired, status_at
from ctxcert.facts import text_of
from ctxcert.text.times import format_moment
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.answer_pb2 import Answer, State
from ctxcert.v1.cell_pb2 import Cell

# The states of a record that is in force, whatever its verdict.
_IN_FORCE = (pb.STATE_CERTIFIED, pb.STATE_PROVISIONAL, pb.STATE_FAILED, pb.STATE_INCONCLUSIVE)
_FIGURES = (
    "fits_context",
    "fits_is_limit",
    "cold_context",
    "warm_context",
    "certified_context",
    "provisional_context",
    "cold",
    "warm",
)
_WAKE_MARGIN_S = 0.01  # so that a timer does not fire just before the expiry that it waits for


def never_measured() -> Answer:
    return Answer(state=pb.STATE_NEVER_MEASURED, reason="It has not been measured yet.")


def about(answer: Answer, node: str, cell: Cell, latency_tier: str) -> Answer:
    """Return the same answer, given for a cell that the node has now."""
    subject = Answer(
        node=node,
        model=text_of(cell.facts, "model_name") or "",
        latency_tier=latency_tier,
        cell_id=cell.id,
        facts=cell.facts,
        current=True,
    )
    moved = _copy_of(answer)
    moved.ClearField("facts")
    moved.MergeFrom(subject)
    return moved


def is_in_force(answer: Answer) -> bool:
    """Return whether an answer rests on a valid record, whatever its verdict."""
    return answer.state in _IN_FORCE


def voided(answer: Answer, state: State.ValueType, reason: str) -> Answer:
    """Return the answer in another state and without its figures, so that none can be read by mistake."""
    void = _copy_of(answer)
    void.state = state
    void.reason = reason
    for name in _FIGURES:
        void.ClearField(name)  # type: ignore[arg-type]
    void.ClearField("statement")
    void.ClearField("stated_at")
    return void


def stale(answer: Answer, why: str) -> Answer:
    """Return the answer as stale. A revoked answer stays revoked, since that says more."""
    if answer.state == pb.STATE_REVOKED:
        return _copy_of(answer)
    return voided(answer, pb.STATE_STALE, f"Certificate {answer.sequence} is stale: {why}")


def as_of(answer: Answer, now: datetime) -> Answer:
    """Return the answer as it is at a moment: the same object, or a voided copy if its record has expired."""
    if not _can_lapse(answer) or not has_expired(answer.expires_at, now):
        return answer
    if answer.state not in _IN_FORCE:
        # A stale answer loses the provisional figure that it carried over, and keeps its own reason.
        return voided(answer, answer.state, answer.reason)
    expired = voided(answer, pb.STATE_EXPIRED, expiry_sentence(answer.sequence, answer.expires_at.ToDatetime(UTC)))
    expired.status = status_at(answer.status, answer.expires_at, now)
    return expired


def expiry_sentence(sequence: int, expires_at: datetime) -> str:
    return f"Certificate {sequence} expired at {format_moment(expires_at)}."


def lapses_at(answer: Answer) -> float:
    """Return when time alone will change this answer, in seconds since the epoch. Infinity means never."""
    if not _can_lapse(answer):
        return math.inf
    return answer.expires_at.seconds + answer.expires_at.nanos / 1e9


def seconds_to_next_lapse(answers: Sequence[Answer], now: datetime) -> float | None:
    """Return how long to wait until time alone has changed one of the answers, or None if it never will."""
    waits_s = [lapses_at(answer) - now.timestamp() for answer in answers]
    ahead_s = [wait_s for wait_s in waits_s if 0 < wait_s < math.inf]
    if not ahead_s:
        return None
    return min(ahead_s) + _WAKE_MARGIN_S


def _can_lapse(answer: Answer) -> bool:
    return answer.state in _IN_FORCE or claim_of(answer) > 0


def _copy_of(answer: Answer) -> Answer:
    copy = Answer()
    copy.CopyFrom(answer)
    return copy
