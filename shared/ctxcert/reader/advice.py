"""From an answer to what a reader may rely on. Every figure is taken from the signed record, never from beside it.

clients/go/advice.go makes the same decisions in the same order.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from google.protobuf.message import DecodeError

from ctxcert.answers.freshness import age_of, why_outdated
from ctxcert.answers.purpose import users_asked
from ctxcert.answers.query import means_profile, unmet, wanted_facts
from ctxcert.answers.states import expiry_sentence, is_in_force
from ctxcert.facts import text_of
from ctxcert.messages import label, measured
from ctxcert.reader import replay
from ctxcert.reader.replay import Floors
from ctxcert.scope import scope_of, summary_of, users_in_words
from ctxcert.trust import signing
from ctxcert.trust.signing import Keys, Untrusted
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, Answer, State, Statement
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert.v1.record_pb2 import Latency, Record, Scope, TierResult


@dataclass(frozen=True)
class Expected:
    """The 95th percentiles of the turns that were measured with the certified context full."""

    first_output_ms: float | None
    decode_ms_per_token: float | None
    turn_ms: float | None
    turns: int


@dataclass(frozen=True)
class Advice:
    """What a reader may rely on.

    `tokens` is the context that may be advertised, within `scope`. It is 0 unless `state` is "certified".
    """

    tokens: int
    state: str
    reason: str
    model: str = ""
    warm: Expected | None = None  # when the stable context is cached
    cold: Expected | None = None  # on every turn of a chain that has no stable prefix
    record: Record | None = field(default=None, repr=False)  # verified; only when certified
    answer: Answer | None = field(default=None, repr=False)  # as the server sent it, and not verified
    scope: Scope | None = field(default=None, repr=False)  # the conditions under which `tokens` holds; verified
    # Seconds since the aggregator stated that the record is current; verified. None if that is not known.
    age_s: float | None = field(default=None, compare=False)


def advise(
    answer: Answer, query: Query, keys: Keys, floors: Floors, now: datetime, max_age_s: float | None = None
) -> Advice:
    """Verify an answer and return what may be concluded from it. This also raises `floors` by what it shows."""
    is_certified = answer.state == STATE_CERTIFIED
    if not is_certified and not answer.HasField("envelope"):
        return _no_tokens(answer, _state_name(answer), answer.reason)
    keys = signing.with_endorsed(keys, answer.endorsements)
    try:
        record = signing.open_record(answer.envelope, keys)
        if is_in_force(answer):
            _check_users(record, query)
        tier = _checked_tier(record, answer, query, floors) if is_certified else None
        statement = _checked_statement(record, answer, keys) if is_certified else Statement()
    except Untrusted as error:
        return _no_tokens(answer, "untrusted", f"The record is refused: {error}.")
    replay.raise_floors(floors, record, answer, query)
    if tier is None:
        return _no_tokens(answer, _state_name(answer), answer.reason)
    # The client checks expiry for itself, since it trusts no server.
    expires_at = record.expires_at.ToDatetime(UTC)
    if expires_at <= now:
        return _no_tokens(answer, "expired", expiry_sentence(record.sequence, expires_at))
    age_s = age_of(statement, now)
    if max_age_s is not None and (reason := why_outdated(record.sequence, statement, max_age_s, now)):
        return Advice(tokens=0, state="outdated", reason=reason, model=answer.model, answer=answer, age_s=age_s)
    return Advice(
        tokens=record.certified_context,
        state="certified",
        reason=summary_of(record),
        model=text_of(record.cell.facts, "model_name") or "",
        warm=_expected(tier.warm),
        cold=_expected(tier.cold),
        record=record,
        answer=answer,
        scope=scope_of(record),
        age_s=age_s,
    )


def _no_tokens(answer: Answer, state: str, reason: str) -> Advice:
    return Advice(tokens=0, state=state, reason=reason, model=answer.model, answer=answer)


def _state_name(answer: Answer) -> str:
    if answer.state not in State.values():  # from a newer server
        return "unspecified"
    return label(State, answer.state)


def _check_users(record: Record, query: Query) -> None:
    """Raise Untrusted if the record is for fewer users than were asked about. An older server ignores that number."""
    users = max(1, scope_of(record).users)
    if users < users_asked(query):
        raise Untrusted(f"it is for {users_in_words(users)}, not {query.users}; the server may need an upgrade")


def _checked_tier(record: Record, answer: Answer, query: Query, floors: Floors) -> TierResult:
    """Return the record's certified tier. Raise Untrusted if the record is no certificate for this query."""
    differing = unmet(record.cell.facts, wanted_facts(query))
    if query.node and query.node != record.node:
        differing.append("node")
    if not means_profile(query, record.latency_tier, scope_of(record).users):
        differing.append("latency_tier")
    if differing:
        raise Untrusted(f"it is about another {', '.join(differing)}")
    tier = _certified_tier(record)
    if tier is None or replay.has_ended(answer):
        raise Untrusted("it is offered as certified, and is not")
    if replay.is_replay(record, query, floors):
        raise Untrusted(f"certificate {record.sequence} is a replay; this client has seen it end, or seen a newer one")
    return tier


def _checked_statement(record: Record, answer: Answer, keys: Keys) -> Statement:
    """Return the statement that lists the record, or an empty one if the answer has none. Else raise Untrusted."""
    if not answer.HasField("statement"):
        return Statement()
    try:
        statement = Statement.FromString(signing.open_envelope(answer.statement, signing.STATEMENT_TYPE, keys))
    except Untrusted as error:
        raise Untrusted(f"the statement beside it is not sound: {error}") from None
    except DecodeError:
        raise Untrusted("the statement beside it cannot be read") from None
    if statement.node != record.node:
        raise Untrusted("the statement beside it is about another node")
    if record.sequence not in statement.sequences:
        raise Untrusted("the statement beside it does not list it as current")
    return statement


def _certified_tier(record: Record) -> TierResult | None:
    for tier in record.tiers:
        if tier.tokens > 0 and tier.tokens == record.certified_context:
            return tier
    return None


def _expected(turns: Latency) -> Expected:
    return Expected(
        first_output_ms=measured(turns.first_output_ms, "p95"),
        decode_ms_per_token=measured(turns.decode_ms_per_token, "p95"),
        turn_ms=measured(turns.turn_ms, "p95"),
        turns=turns.turn_ms.count,
    )
