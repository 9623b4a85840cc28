"""What a record says in words: why it is provisional, how sure it is, and the line that sums it up."""

from collections.abc import Iterator

from ctxcert.facts import FACTS, text_of
from ctxcert.text.units import format_tokens
from ctxcert.v1.cell_pb2 import RESULT_CLASS_CONTENOX_PRODUCT_PATH
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Latency, Record, Reservation, TierResult
from ctxcert_aggregator.judge.counting import TOLERATED_MISS_RATE
from ctxcert_aggregator.judge.evidence import CLIMBS, FAIL, INCONCLUSIVE, PASS, Evidence
from ctxcert_aggregator.judge.gates import fallback
from ctxcert_aggregator.judge.ladder import Ladder
from ctxcert_aggregator.judge.record.tiers import why_inconclusive
from ctxcert_aggregator.policy.profiles import checks_quality


def reservations(evidence: Evidence, ladder: Ladder) -> Iterator[Reservation]:
    """Yield each reason why this evidence can support only a provisional figure."""
    cell = evidence.cell
    if cell.result_class != RESULT_CLASS_CONTENOX_PRODUCT_PATH:
        sentence = "The turns did not go through contenox; put it on PATH or name it with --contenox, and turn raw off."
        yield Reservation(code="raw", sentence=sentence)
    if evidence.level != LEVEL_FULL:
        sentence = "Level quick only screens the tiers; pass --level full, or set level in a fleet."
        yield Reservation(code="quick", sentence=sentence)
    if not checks_quality(evidence.profile):
        sentence = "Quality was not checked; set quality.floor or quality.keep above 0 in the policy."
        yield Reservation(code="quality_unchecked", sentence=sentence)
    if missing := [name for name, spec in FACTS.items() if spec.required and name not in cell.facts]:
        remedy = "declare each with --fact NAME=VALUE, or under facts in agent.toml"
        sentence = f"These facts are unknown: {', '.join(missing)}; {remedy}."
        yield Reservation(code="unknown_facts", sentence=sentence)
    if text_of(cell.facts, "device_kind") and _passed_without_placement(ladder):
        sentence = "Nothing shows that all of the model is on the accelerator; if it is, declare the fact offload=full."
        yield Reservation(code="placement_unchecked", sentence=sentence)


def _passed_without_placement(ladder: Ladder) -> bool:
    """Return whether some tier passed although nothing showed where the model was."""
    for rung in ladder.rungs:
        passed = all(rung.verdict(climb) == PASS for climb in CLIMBS)
        placement_shown = any(check.gate.check is fallback.check for check in rung.checks)
        if passed and not placement_shown:
            return True
    return False


def confidence(record: Record) -> str:
    """Return how sure the warm and the cold context are, or nothing if neither reached a tier."""
    by_tokens = {tier.tokens: tier for tier in record.tiers}
    claims = []
    if record.warm_context:
        claims.append(_confidence_of("warm", record.warm_context, by_tokens[record.warm_context].warm))
    if record.cold_context:
        claims.append(_confidence_of("cold", record.cold_context, by_tokens[record.cold_context].cold))
    if not claims:
        return ""
    return (
        f"Confidence that {1 - TOLERATED_MISS_RATE:.0%} of turns meet their budgets: {' and '.join(claims)}, "
        "assuming that turns are independent. History turns are too few for a figure."
    )


def _confidence_of(name: str, tokens: int, turns: Latency) -> str:
    counts = f"{turns.hits} of {turns.hits + turns.misses} turns in budget"
    return f"{turns.confidence:.1%} for {name} turns at {format_tokens(tokens)} ({counts})"


def claim(record: Record) -> str:
    """Return the first sentence of the summary, which says what holds."""
    if record.certified_context:
        return f"Certified: {format_tokens(record.certified_context)} ({record.latency_tier})."
    if record.provisional_context:
        codes = ", ".join(reservation.code for reservation in record.reservations)
        tokens = format_tokens(record.provisional_context)
        return f"Provisional, not certified ({codes}): {tokens} ({record.latency_tier})."
    return f"Nothing is certified ({record.latency_tier})."


def obstacle(record: Record, ladder: Ladder) -> str:
    """Return the rest of the summary, which says what stopped the next tier."""
    if record.HasField("interruption"):
        stopped = f"Measuring stopped: {record.interruption.message}."
        failed = [tier for tier in record.tiers if tier.verdict == FAIL]
        return f"{_failure(failed[0])} {stopped}" if failed else stopped
    for tier, rung in zip(record.tiers, ladder.rungs, strict=False):
        if tier.verdict == FAIL:
            return _failure(tier)
        if tier.verdict == INCONCLUSIVE:
            return f"{format_tokens(tier.tokens)} is inconclusive. {why_inconclusive(rung)}"
    return "That is the top of the ladder."


def obstacle_of(record: Record) -> str:
    """Return an issued record's obstacle: its summary without the claim, which may no longer hold."""
    if record.obstacle:
        return record.obstacle
    # Records up to 0.2.0 have only the summary, whose first sentence ends with the profile's name.
    return record.summary.partition(f"({record.latency_tier}). ")[2]


def _failure(tier: TierResult) -> str:
    sentences = [gate.sentence for gate in tier.gates if gate.verdict == FAIL]
    return f"{format_tokens(tier.tokens)} failed {', '.join(tier.failed_gates)}. {sentences[0]}"
