"""From a node's answers to the one that a reader asked for. The aggregator and the agents choose alike."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from ctxcert.errors import ConfigError
from ctxcert.facts import FACTS, text_of, value_of
from ctxcert.text.times import format_moment
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.answer_pb2 import Answer, State
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_VALID
from ctxcert.v1.certificate_service_pb2 import PickRequest, PickResponse, Query
from ctxcert.v1.fact_pb2 import Fact

HOLDING = (pb.STATE_CERTIFIED, pb.STATE_PROVISIONAL, pb.STATE_FAILED, pb.STATE_INCONCLUSIVE)
_FIGURES = ("fits_context", "cold_context", "warm_context", "certified_context", "provisional_context", "cold", "warm")


def copy_of(answer: Answer) -> Answer:
    copy = Answer()
    copy.CopyFrom(answer)
    return copy


def never_measured() -> Answer:
    return Answer(state=pb.STATE_NEVER_MEASURED, reason="It has not been measured yet.")


def about(answer: Answer, node: str, cell: Cell, latency_tier: str) -> Answer:
    """The same answer, given for a cell that the node has now."""
    moved = copy_of(answer)
    moved.ClearField("facts")
    model = text_of(cell.facts, "model_name") or ""
    moved.MergeFrom(
        Answer(node=node, model=model, latency_tier=latency_tier, cell_id=cell.id, facts=cell.facts, current=True)
    )
    return moved


def voided(answer: Answer, state: State.ValueType, reason: str) -> Answer:
    """The same record, with no figure left to be read by mistake."""
    void = copy_of(answer)
    void.state, void.reason = state, reason
    for name in _FIGURES:
        void.ClearField(name)  # type: ignore[arg-type]
    return void


def lapses_at(answer: Answer) -> float:
    """When time alone will change this answer, in seconds since the epoch."""
    claims = answer.state in HOLDING or answer.provisional_context
    return answer.expires_at.seconds + answer.expires_at.nanos / 1e9 if claims else math.inf


def seconds_to_next_lapse(answers: Sequence[Answer]) -> float | None:
    now = datetime.now(UTC).timestamp()
    return min((moment - now + 0.01 for moment in map(lapses_at, answers) if now < moment < math.inf), default=None)


def as_of(answer: Answer, now: datetime) -> Answer:
    if now.timestamp() < lapses_at(answer):
        return answer
    if answer.state not in HOLDING:
        return voided(answer, answer.state, answer.reason)
    expired = voided(answer, pb.STATE_EXPIRED, expiry_sentence(answer.sequence, answer.expires_at.ToDatetime(UTC)))
    expired.status = STATUS_EXPIRED if answer.status == STATUS_VALID else answer.status
    return expired


def expiry_sentence(sequence: int, expires: datetime) -> str:
    return f"Certificate {sequence} expired at {format_moment(expires)}."


def _normal_digest(digest: str) -> str:
    return "sha256:" + digest.strip().lower().removeprefix("sha256:")


def wanted_facts(query: Query) -> dict[str, str]:
    for name in query.facts:
        if name not in FACTS:
            nearest = difflib.get_close_matches(name, FACTS, n=1, cutoff=0)[0]
            raise ConfigError(f"{name[:64]!r} is not a fact; the nearest is {nearest!r}")
    named = {"model_digest": query.model_digest, "model_name": query.model, "backend": query.backend}
    if twice := next((name for name, value in named.items() if value and name in query.facts), None):
        raise ConfigError(f"{twice} is given twice; leave it out of the facts")
    wanted = dict(query.facts) | {name: value for name, value in named.items() if value}
    if "model_digest" in wanted:
        wanted["model_digest"] = _normal_digest(wanted["model_digest"])
        if not re.fullmatch(r"sha256:[0-9a-f]+", wanted["model_digest"]):
            raise ConfigError("model_digest must be the SHA-256 of the weights, in hex")
    return wanted


def unmet(facts: Mapping[str, Fact], wanted: Mapping[str, str]) -> list[str]:
    """The wanted facts that are different here, or unknown."""

    def agrees(name: str, text: str) -> bool:
        if name not in facts:
            return False
        if name == "model_digest":
            return _normal_digest(facts[name].text) == _normal_digest(text)
        return str(value_of(facts[name])) == text

    return sorted(name for name, text in wanted.items() if not agrees(name, text))


def matching(answers: Sequence[Answer], query: Query) -> list[Answer]:
    return _matching(answers, query.latency_tier, wanted_facts(query))


def _matching(answers: Sequence[Answer], latency_tier: str, wanted: Mapping[str, str]) -> list[Answer]:
    return [each for each in answers if latency_tier in ("", each.latency_tier) and not unmet(each.facts, wanted)]


def choose(answers: Sequence[Answer], query: Query) -> Answer:
    """Never the best or the newest of several: which of them the reader will run is not ours to guess."""
    wanted = wanted_facts(query)
    if "model_digest" not in wanted and "model_name" not in wanted:
        raise ConfigError("name the model, by model_digest or model")
    found = _matching(answers, query.latency_tier, wanted)
    current = [each for each in found if each.current]
    if len(current) == 1:
        return current[0]
    if found and not current:
        return max(found, key=lambda each: each.sequence)
    state, reason = (pb.STATE_AMBIGUOUS, _ambiguity(current)) if found else _absence(answers, query, wanted)
    return Answer(state=state, reason=reason, node=query.node, model=query.model, latency_tier=query.latency_tier)


def _ambiguity(found: Sequence[Answer]) -> str:
    choices = {"latency_tier": {each.latency_tier for each in found}}
    for name in FACTS:
        choices[name] = {str(value_of(each.facts[name])) if name in each.facts else "unknown" for each in found}
    listed = "; ".join(f"{name} ({' or '.join(sorted(values))})" for name, values in choices.items() if len(values) > 1)
    return f"{len(found)} answers fit. Say which you mean by one of: {listed}."


def _absence(answers: Sequence[Answer], query: Query, wanted: Mapping[str, str]) -> tuple[State.ValueType, str]:
    model: dict[str, str] = {name: wanted[name] for name in ("model_digest", "model_name") if name in wanted}
    same_model = [each for each in answers if each.current and not unmet(each.facts, model)]
    if not answers:
        reason = f"Nothing is known of any model on {query.node}."
    elif not same_model:
        reason = f"{query.node} has reported no such model."
    elif query.latency_tier and all(each.latency_tier != query.latency_tier for each in same_model):
        reason = f"There is no profile {query.latency_tier!r}; there is {_profiles(same_model)}."
    else:
        differing = min((unmet(each.facts, wanted) for each in same_model), key=len)
        reason = f"{query.node} has this model only with other settings: {', '.join(differing)}."
    return pb.STATE_NEVER_MEASURED, reason


def _profiles(answers: Sequence[Answer]) -> str:
    return ", ".join(sorted({each.latency_tier for each in answers}))


def rank(answers: Sequence[Answer], request: PickRequest) -> PickResponse:
    current, profile = [each for each in answers if each.current], request.query.latency_tier
    known = {each.latency_tier for each in current}
    if profile and known and profile not in known:
        raise ConfigError(f"there is no profile {profile!r} here; there is {_profiles(current)}")
    if not profile and len(known) > 1:
        raise ConfigError(f"name the profile, since each has budgets of its own: {_profiles(current)}")
    picked, needed = PickResponse(), max(1, request.min_context)
    for each in sorted(matching(current, request.query), key=_merit):
        if each.certified_context >= needed:
            picked.serving.append(each)
        elif max(each.fits_context, each.provisional_context) >= needed:
            picked.fitting.append(each)
        else:
            picked.others.append(each)
    return picked


def _merit(answer: Answer) -> tuple[int, int, float, str, str]:
    turn_ms = answer.warm.turn_ms.p95 if answer.warm.turn_ms.count else math.inf
    backend = text_of(answer.facts, "backend") or ""
    return -answer.certified_context, -answer.provisional_context, turn_ms, answer.model, backend


def order(answer: Answer) -> tuple[str, str, str, str]:
    return answer.node, answer.model, answer.latency_tier, answer.cell_id
