"""The statement of which records are current: putting it beside answers, and judging its age.

clients/go/freshness.go judges the age in the same way.
"""

from collections.abc import Iterable
from datetime import UTC, datetime

from ctxcert.answers import states
from ctxcert.v1.answer_pb2 import STATE_OUTDATED, Answer, Statement
from ctxcert.v1.envelope_pb2 import Envelope

AHEAD_TOLERANCE_S = 5  # two clocks never agree exactly
_CAUSES = "The aggregator may be away or need an upgrade, as may the agent, or a clock may be wrong."


def with_statement(answers: Iterable[Answer], envelope: Envelope) -> list[Answer]:
    """Return the answers, with the statement beside those that it lists. This does not verify it."""
    statement = Statement.FromString(envelope.payload)
    stated = []
    for answer in answers:
        if states.is_in_force(answer) and answer.node == statement.node and answer.sequence in statement.sequences:
            copy = Answer()
            copy.CopyFrom(answer)
            copy.statement.CopyFrom(envelope)
            copy.stated_at.CopyFrom(statement.stated_at)
            stated.append(copy)
        else:
            stated.append(answer)
    return stated


def age_of(dated: Answer | Statement, now: datetime) -> float | None:
    """Return a statement's age in seconds. It is None without a date, or with one in the future."""
    if not dated.HasField("stated_at"):
        return None
    age_s = (now - dated.stated_at.ToDatetime(UTC)).total_seconds()
    if age_s < -AHEAD_TOLERANCE_S:
        return None
    return max(age_s, 0)


def why_outdated(sequence: int, dated: Answer | Statement, max_age_s: float, now: datetime) -> str | None:
    """Return why a record is not known to have been current within the last `max_age_s`, or None if it is."""
    if not dated.HasField("stated_at"):
        return f"No statement says that certificate {sequence} is current. {_CAUSES}"
    age_s = age_of(dated, now)
    if age_s is None:
        return (
            f"The statement on certificate {sequence} is dated in the future. This clock or the aggregator's is wrong."
        )
    if age_s > max_age_s:
        return f"Certificate {sequence} was last stated to be current {age_s:.0f} s ago, which is too long. {_CAUSES}"
    return None


def held_to_age(answer: Answer, max_age_s: float, now: datetime) -> Answer:
    """Return the same answer, or a voided copy if it is in force and its statement is not young enough."""
    if not states.is_in_force(answer):
        return answer
    reason = why_outdated(answer.sequence, answer, max_age_s, now)
    return states.voided(answer, STATE_OUTDATED, reason) if reason else answer
