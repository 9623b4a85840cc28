"""What a ladder's state means for its job."""

from dataclasses import replace
from typing import NamedTuple

from ctxcert.answers.lifecycle import claim_of
from ctxcert.text.units import format_tokens
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.judge.climb.forecast import RUN_START_MS
from ctxcert_aggregator.judge.climb.ladder import Check, Ladder, Rung, apply_gates
from ctxcert_aggregator.judge.evidence import CLIMBS, Evidence
from ctxcert_aggregator.judge.gates.table import GATES
from ctxcert_aggregator.judge.maths.counting import Strictness
from ctxcert_aggregator.judge.record.obstacle import why_failed
from ctxcert_aggregator.judge.record.tiers import first_with_room
from ctxcert_aggregator.judge.samples.waves import share_of_wave


class TierFailure(NamedTuple):
    tier: int
    reason: str


def with_round(ladder: Ladder, evidence: Evidence) -> Ladder:
    """Return the ladder, with the tier of a round that disagreed even if the climb has not got back there yet.

    A gate that failed the round has to end the old record now. The climb may take days, or never get that far.
    """
    if evidence.basis is None:
        return ladder
    tokens = evidence.basis.record.certified_context
    last = ladder.rungs[-1]
    if last.tokens >= tokens or not evidence.at(tokens):
        return ladder
    tier = replace(last.tier.at(tokens), strictness=dict.fromkeys(CLIMBS, Strictness.SCREEN))
    return replace(ladder, rungs=[*ladder.rungs, apply_gates(tier)])


def lowest_failure(ladder: Ladder) -> TierFailure | None:
    """Return the first gate that failed, at the lowest tier where any did."""
    for rung in ladder.rungs:
        if rung.failures:
            return _describe(rung, rung.failures[0])
    return None


def lowest_fault(ladder: Ladder) -> TierFailure | None:
    """Return the lowest failure that also speaks against the cell's records under other profiles."""
    for rung in ladder.rungs:
        for check in rung.failures:
            if check.gate.disproves_other_profiles:
                return _describe(rung, check)
    return None


def _describe(rung: Rung, check: Check) -> TierFailure:
    return TierFailure(rung.tokens, f"at {format_tokens(rung.tokens)}, {why_failed([check])}")


def deserves_retry(record: Record) -> bool:
    """Return whether nothing passed, for a reason that may not hold next time. A slow model waits for its renewal."""
    if claim_of(record):
        return False
    first = first_with_room(record.tiers)
    if any(gate.code for gate in first.gates):
        return False  # trying a tier that is too close to call until it passes would undo the margin
    failed = first.failed_gates
    if not failed:
        return True
    return any(gate.retried for gate in GATES if gate.name in failed)


def measuring_ms(evidence: Evidence) -> float:
    """Return about how long the evidence took to gather."""
    return sum(sample.turn_ms * share_of_wave(sample) for sample in evidence.samples) + RUN_START_MS * len(
        evidence.runs
    )
