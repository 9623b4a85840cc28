"""What stopped the next tier, in words."""

from collections.abc import Sequence

from ctxcert.text.units import format_tokens
from ctxcert.v1.record_pb2 import Record, TierResult
from ctxcert_aggregator.judge.climb.ladder import Check, Ladder, Rung
from ctxcert_aggregator.judge.evidence import INCONCLUSIVE
from ctxcert_aggregator.judge.record import agent
from ctxcert_aggregator.judge.record.tiers import most_telling_open_check, sentences_of
from ctxcert_aggregator.judge.tier import FORECAST, TOO_CLOSE, TOO_SMALL

_ENDINGS = {
    TOO_CLOSE: "is too close to the budget to be certified",
    FORECAST: "was not tried: smaller tiers show that it would be too slow",
    TOO_SMALL: "is too small for the agent",
}
_NO_LARGER_TIER = "That is the largest tier of this run; to try more, add larger tiers with --tiers or in the profile."


def obstacle(record: Record, ladder: Ladder) -> str:
    """Return the rest of the summary, which says what stopped the next tier."""
    if record.HasField("interruption"):
        stopped = f"Measuring stopped: {record.interruption.message}."
        failed = [rung for rung in ladder.rungs if rung.failures]
        return f"{_failure(failed[0])} {stopped}" if failed else stopped
    reached = list(zip(record.tiers, ladder.rungs, strict=False))
    sentences = []
    # A tier that is too small stops nothing, unless the ladder found no larger one that it could measure.
    if not any(tier.HasField("agent") for tier in record.tiers):
        sentences += [_why_not(tier, rung) for tier, rung in reached if rung.is_too_small][-1:]
    for tier, rung in reached:
        if not rung.is_too_small and (why_not := _why_not(tier, rung)):
            return " ".join([*sentences, why_not, *agent.causes(tier, rung.tier.evidence)])
    return " ".join(sentences) or _NO_LARGER_TIER


def _why_not(tier: TierResult, rung: Rung) -> str:
    """Return why a tier did not pass, or nothing if it did."""
    if rung.failures:
        return _failure(rung)
    for gate in tier.gates:
        if gate.code:
            return f"{format_tokens(tier.tokens)} {_ENDINGS[gate.code]} (gate {gate.gate}). {gate.sentence}"
    if tier.verdict == INCONCLUSIVE:
        check = most_telling_open_check(rung)
        opening = f"{format_tokens(tier.tokens)} is inconclusive: there is too little evidence (gate {check.gate.name})"
        return " ".join([f"{opening}.", *sentences_of(rung, check)])
    return ""


def _failure(rung: Rung) -> str:
    return f"{format_tokens(rung.tokens)} failed: {why_failed(rung.failures)}"


def why_failed(failures: Sequence[Check]) -> str:
    """Return the first failure in plain words, every gate that failed in brackets, and that first one's figures."""
    first = failures[0]
    names = list(dict.fromkeys(check.gate.name for check in failures))
    gates = f"gate {names[0]}" if len(names) == 1 else f"gates {', '.join(names)}"
    problem = first.finding.problem or first.gate.problem
    return f"{problem} ({gates}). {first.finding.sentence}"


def obstacle_of(record: Record) -> str:
    """Return an issued record's obstacle: its summary without the claim, which may no longer hold."""
    if record.obstacle:
        return record.obstacle
    # Records up to 0.2.0 have only the summary, whose first sentence ends with the profile's name.
    return record.summary.partition(f"({record.latency_tier}). ")[2]
