"""A rough estimate of the time that a ladder still needs, from the turns taken so far."""

import statistics

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.run_pb2 import STAGE_CONFIRM
from ctxcert_aggregator.judge import counting
from ctxcert_aggregator.judge.evidence import FAIL, Evidence
from ctxcert_aggregator.judge.gates import capacity, quality
from ctxcert_aggregator.judge.ladder import Ladder
from ctxcert_aggregator.judge.turns import completed
from ctxcert_aggregator.policy.profiles import checks_quality

# How a turn's time grows with its tier: attention makes prefill more than linear.
_GROWTH = {pb.TURN_KIND_COLD: 1.25, pb.TURN_KIND_WARM: 0.5, pb.TURN_KIND_PROBE: 0.5}
RUN_START_MS = 1000
_RUNS_PER_TIER = 4


def remaining_s(evidence: Evidence, ladder: Ladder) -> float | None:
    if not ladder.needs:
        return 0
    if expected_turn_ms(evidence, pb.TURN_KIND_COLD, ladder.tier) is None:
        return None

    def cost(kind: pb.TurnKind.ValueType, tier: int) -> float:
        return expected_turn_ms(evidence, kind, tier) or (expected_turn_ms(evidence, pb.TURN_KIND_COLD, tier) or 0) / 4

    if ladder.stage == STAGE_CONFIRM:
        turns = {need.step.kind: need.step.count for need in ladder.needs}
        warm = (
            turns.get(pb.TURN_KIND_WARM, 0)
            + turns.get(pb.TURN_KIND_HISTORY, 0) * evidence.profile.workload.history_turns
        )
        cold_ms = turns.get(pb.TURN_KIND_COLD, 0) * cost(pb.TURN_KIND_COLD, ladder.tier)
        return (cold_ms + warm * cost(pb.TURN_KIND_WARM, ladder.tier)) / 1000
    profile, total_ms, top = evidence.profile, 0.0, 0
    probes = quality.TIER_PROBES if checks_quality(profile) else 0
    if probes:
        lacking = max(0, quality.SHORT_PROBES - len(evidence.short_context))
        total_ms += lacking * cost(pb.TURN_KIND_PROBE, profile.tiers[0])
    for tier in profile.tiers:
        if FAIL in (capacity.fit(evidence, tier).verdict, capacity.clamp(evidence, tier).verdict):
            break
        if tier >= ladder.tier:
            like_warm = evidence.at(tier, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY, pb.TURN_KIND_NEW_SESSION)
            lacking_turns = {
                pb.TURN_KIND_COLD: 1 + bool(probes) - len(evidence.at(tier, pb.TURN_KIND_COLD)),
                pb.TURN_KIND_WARM: 5 + profile.workload.history_turns - len(like_warm),
                pb.TURN_KIND_PROBE: probes - len(evidence.at(tier, pb.TURN_KIND_PROBE)),
            }
            total_ms += sum(max(0, count) * cost(kind, tier) for kind, count in lacking_turns.items())
            total_ms += _RUNS_PER_TIER * RUN_START_MS
        if cost(pb.TURN_KIND_WARM, tier) > profile.warm.turn_ms and tier >= ladder.tier:
            break
        top = tier
    if top and evidence.level == LEVEL_FULL:
        total_ms += counting.CONFIRM_COLD.turns[0] * cost(pb.TURN_KIND_COLD, top)
        total_ms += counting.CONFIRM_WARM.turns[0] * cost(pb.TURN_KIND_WARM, top)
    return total_ms / 1000


def expected_turn_ms(evidence: Evidence, kind: pb.TurnKind.ValueType, tier: int) -> float | None:
    """Scaled from the highest tier that has such turns."""
    turns = [turn for turn in evidence.samples if turn.kind == kind and completed(turn)]
    if not turns:
        return None
    known = tier if any(turn.tier_tokens == tier for turn in turns) else max(turn.tier_tokens for turn in turns)
    median = statistics.median(turn.turn_ms for turn in turns if turn.tier_tokens == known)
    return median * float((tier / known) ** _GROWTH[kind])
