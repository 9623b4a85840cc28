"""What the evidence behind a record supports, in words."""

from ctxcert.answers.lifecycle import claim_of
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.record_pb2 import Latency, Record, TierResult
from ctxcert_aggregator.judge.climb.ladder import Ladder, Rung
from ctxcert_aggregator.judge.gates import stalls


def support(record: Record, ladder: Ladder) -> str:
    """Return what the turns at the claimed tier show and what they cannot, or nothing if no tier is claimed."""
    claim = claim_of(record)
    if not claim:
        return ""
    [tier] = [tier for tier in record.tiers if tier.tokens == claim]
    [rung] = [rung for rung in ladder.rungs if rung.tokens == claim]
    counts = (
        f"At {format_tokens(claim)}, {_in_budget(tier.cold)} cold, {_in_budget(tier.warm)} warm and "
        f"{_in_budget(tier.history)} history turns met their budgets"
    )
    if record.concurrency > 1:
        before, after = _in_budget(tier.warm_before_cold), _in_budget(tier.warm_after_cold)
        counts += (
            f", as did {before} before and {after} after another user's cold turn, each counted once for all "
            f"{record.concurrency} users by the slowest"
        )
    if not rung.tier.certifies:
        return f"{counts}.{_left_out(tier)} That shows the usual speed, but so few turns do not show a p95."
    return " ".join([f"{counts}, {_under_load(tier)}.{_left_out(tier)}", *_findings(rung), *_beyond(record, claim)])


def _in_budget(turns: Latency) -> str:
    return f"{turns.hits} of {turns.hits + turns.misses}"


def _left_out(tier: TierResult) -> str:
    """Return a sentence, after a space, on the turns that the counts do not hold, or nothing if there are none."""
    parts = []
    if tier.set_aside:
        parts.append(f"{tier.set_aside} that other work disturbed")
    if errors := sum(tier.errors.values()):
        parts.append(f"{errors} that ended in an error")
    if not parts:
        return ""
    return f" Those counts leave out {' and '.join(parts)}."


def _under_load(tier: TierResult) -> str:
    return f"in {format_ms(1000 * tier.load_s)} of load"


def _findings(rung: Rung) -> list[str]:
    sentences = ["The times of each kind are far enough below the budget to show that their p95 is within it."]
    if any(check.gate.check is stalls.small_turns for check in rung.checks):
        sentences.append("Small turns showed no frequent stalls.")
    sentences.append("Rare stalls that hit only deep cold turns, and slow spells at other times, would not have shown.")
    return sentences


def _beyond(record: Record, claim: int) -> list[str]:
    """Return a sentence for a climb that got further than the other."""
    sentences = []
    for name, tokens in (("Cold", record.cold_context), ("Warm", record.warm_context)):
        if tokens > claim:
            sentences.append(
                f"{name} turns alone held at {format_tokens(tokens)}, with fewer probes and no minimum time under load."
            )
    return sentences
