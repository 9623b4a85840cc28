"""From an answer to what a reader may rely on. Every figure is taken from the signed record, never from beside it."""

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime

from ctxcert.answers import choose
from ctxcert.facts import text_of
from ctxcert.messages import label, measured
from ctxcert.trust import signing
from ctxcert.trust.signing import Keys, Untrusted
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, Answer, State
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_SUPERSEDED
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert.v1.record_pb2 import Latency, Record

Floors = dict[str, int]  # the lowest sequence number that is still believed, for each cell and each question
_FINAL = (STATUS_STALE, STATUS_REVOKED, STATUS_SUPERSEDED)


@dataclass(frozen=True)
class Expected:
    """The 95th percentiles of the turns that were measured with the certified context full."""

    first_output_ms: float | None
    decode_ms_per_token: float | None
    turn_ms: float | None
    turns: int


@dataclass(frozen=True)
class Advice:
    """`tokens` is the context that may be advertised. It is 0 unless `state` is "certified"."""

    tokens: int
    state: str
    reason: str
    model: str = ""
    warm: Expected | None = None  # when the stable context is cached
    cold: Expected | None = None  # on every turn of a chain that has no stable prefix
    record: Record | None = field(default=None, repr=False)  # verified; only when certified
    answer: Answer | None = field(default=None, repr=False)  # as the server sent it, and not verified


def advise(answer: Answer, query: Query, keys: Keys, floors: Floors, now: datetime) -> Advice:
    """`floors` is raised by what the answer shows."""
    state = label(State, answer.state) if answer.state in State.values() else "unspecified"
    if answer.state != STATE_CERTIFIED and not answer.HasField("envelope"):
        return Advice(0, state, answer.reason, answer.model, answer=answer)
    try:
        record = signing.open_record(answer.envelope, signing.with_endorsed(keys, answer.endorsements))
        if answer.state == STATE_CERTIFIED:
            _check(record, answer, query, floors)
    except Untrusted as error:
        return Advice(0, "untrusted", f"The record is refused: {error}.", answer.model, answer=answer)
    for subject in _subjects(record, query)[: 1 + (answer.current or answer.state == STATE_CERTIFIED)]:
        floors[subject] = max(floors.get(subject, 0), record.sequence + (answer.status in _FINAL))
    if answer.state != STATE_CERTIFIED:
        return Advice(0, state, answer.reason, answer.model, answer=answer)
    if (expires := record.expires_at.ToDatetime(UTC)) <= now:
        return Advice(0, "expired", choose.expiry_sentence(record.sequence, expires), answer.model, answer=answer)
    tier = next(tier for tier in record.tiers if tier.tokens == record.certified_context)
    model = text_of(record.cell.facts, "model_name") or ""
    warm, cold = _expected(tier.warm), _expected(tier.cold)
    return Advice(record.certified_context, state, record.summary, model, warm, cold, record, answer)


def _check(record: Record, answer: Answer, query: Query, floors: Floors) -> None:
    other = choose.unmet(record.cell.facts, choose.wanted_facts(query))
    other += ["node"] * (query.node not in ("", record.node))
    other += ["latency_tier"] * (query.latency_tier not in ("", record.latency_tier))
    if other:
        raise Untrusted(f"it is about another {', '.join(other)}")
    if answer.status in _FINAL or not any(0 < tier.tokens == record.certified_context for tier in record.tiers):
        raise Untrusted("it is offered as certified, and is not")
    if any(record.sequence < floors.get(subject, 0) for subject in _subjects(record, query)):
        raise Untrusted(f"certificate {record.sequence} is a replay; this client has seen it end, or seen a newer one")


def _subjects(record: Record, query: Query) -> tuple[str, str]:
    """The second catches an old record of another cell, such as from before an upgrade. Go makes the same names."""
    wanted = choose.wanted_facts(query)
    asked = [query.node, record.latency_tier, *(f"{name}={wanted[name]}" for name in sorted(wanted))]
    question = hashlib.sha256("\0".join(asked).encode()).hexdigest()[:32]
    return f"cell/{record.node}/{record.cell.id}/{record.latency_tier}", f"question/{question}"


def _expected(turns: Latency) -> Expected:
    spreads = (turns.first_output_ms, turns.decode_ms_per_token, turns.turn_ms)
    first_output_ms, decode_ms, turn_ms = (measured(spread, "p95") for spread in spreads)
    return Expected(first_output_ms, decode_ms, turn_ms, turns.turn_ms.count)
