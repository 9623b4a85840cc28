"""What a record says in words: why it is provisional, how sure it is, and the line that sums it up."""

from collections.abc import Iterator

from ctxcert.facts import FACTS, text_of
from ctxcert.text.units import format_tokens
from ctxcert.v1.cell_pb2 import RESULT_CLASS_CONTENOX_PRODUCT_PATH
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import GateResult, Record, Reservation, TierResult
from ctxcert.v1.sample_pb2 import CALLER_ONE_SHOT
from ctxcert_aggregator.judge.counting import TOLERATED_MISS_RATE
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS, Evidence
from ctxcert_aggregator.judge.ladder import CLIMBS, Ladder
from ctxcert_aggregator.policy.profiles import checks_quality


def reservations(evidence: Evidence, ladder: Ladder) -> Iterator[Reservation]:
    cell = evidence.cell
    if cell.result_class != RESULT_CLASS_CONTENOX_PRODUCT_PATH:
        sentence = "The turns did not go through contenox; put it on PATH or name it with --contenox, and turn raw off."
        yield Reservation(code="raw", sentence=sentence)
    if evidence.level != LEVEL_FULL:
        yield Reservation(
            code="quick", sentence="Level quick only screens the tiers; pass --level full, or set level in a fleet."
        )
    if not checks_quality(evidence.profile):
        sentence = "Quality was not checked; set quality.floor or quality.keep above 0 in the policy."
        yield Reservation(code="quality_unchecked", sentence=sentence)
    if missing := [name for name, spec in FACTS.items() if spec.required and name not in cell.facts]:
        remedy = "declare each with --fact NAME=VALUE, or under facts in agent.toml"
        sentence = f"These facts are unknown: {', '.join(missing)}; {remedy}."
        yield Reservation(code="unknown_facts", sentence=sentence)
    passed = [rung for rung in ladder.rungs if all(rung.verdict(climb) == PASS for climb in CLIMBS)]
    placed = all(any(check.gate == "fallback" for check in rung.checks) for rung in passed)
    if not placed and text_of(cell.facts, "device_kind"):
        sentence = "Nothing shows that all of the model is on the accelerator; if it is, declare the fact offload=full."
        yield Reservation(code="placement_unchecked", sentence=sentence)


def one_shot_failure(evidence: Evidence) -> list[str]:
    failed = [turn for turn in evidence.samples if turn.caller == CALLER_ONE_SHOT and turn.HasField("error")]
    return [f"A one-shot turn failed: {turn.error.message}." for turn in failed[:1]]


def confidence(record: Record) -> str:
    claims = []
    for name, tokens in (("warm", record.warm_context), ("cold", record.cold_context)):
        for turns in (getattr(tier, name) for tier in record.tiers if tier.tokens == tokens):
            counts = f"{turns.hits} of {turns.hits + turns.misses} turns in budget"
            claims.append(f"{turns.confidence:.1%} for {name} turns at {format_tokens(tokens)} ({counts})")
    if not claims:
        return ""
    return (
        f"Confidence that {1 - TOLERATED_MISS_RATE:.0%} of turns meet their budgets: {' and '.join(claims)}, "
        "assuming that turns are independent. History turns are too few for a figure."
    )


def summary(record: Record) -> str:
    served = min(record.cold_context, record.warm_context)
    if record.certified_context:
        opening = f"Certified: {format_tokens(served)} ({record.latency_tier})."
    elif served:
        reasons = ", ".join(reservation.code for reservation in record.reservations)
        opening = f"Provisional, not certified ({reasons}): {format_tokens(served)} ({record.latency_tier})."
    else:
        opening = f"Nothing is certified ({record.latency_tier})."
    if record.HasField("interruption"):
        failed = next((tier for tier in record.tiers if tier.verdict == FAIL), None)
        return f"{opening} {_obstacle(failed) + ' ' if failed else ''}Measuring stopped: {record.interruption.message}."
    stopped = next((tier for tier in record.tiers if tier.verdict != PASS), None)
    return f"{opening} {_obstacle(stopped) if stopped else 'That is the top of the ladder.'}"


def obstacle_of(record: Record) -> str:
    """Return what stopped the next tier, without the claim that opens the summary and may no longer hold."""
    if record.obstacle:
        return record.obstacle
    # Records up to 0.2.0 have only the summary, whose first sentence ends with the profile's name.
    return record.summary.partition(f"({record.latency_tier}). ")[2]


def _obstacle(tier: TierResult) -> str:
    name = format_tokens(tier.tokens)
    if tier.verdict == FAIL:
        first = next(gate for gate in tier.gates if gate.verdict == FAIL)
        return f"{name} failed {', '.join(tier.failed_gates)}. {first.sentence}"
    return f"{name} is inconclusive. {max(tier.gates, key=_tells).sentence}"


def _tells(gate: GateResult) -> tuple[bool, int]:
    """Of the open gates, one that names a cause does so in a second sentence."""
    return gate.verdict == INCONCLUSIVE, gate.sentence.count(". ")
