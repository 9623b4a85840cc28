"""Turning the ladder's needs into the next run."""

import copy
import math

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Budget
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Run, Step
from ctxcert_aggregator.judge.evidence import FAIL, Evidence, Need
from ctxcert_aggregator.judge.forecast import expected_turn_ms
from ctxcert_aggregator.judge.ladder import Ladder

# A late turn runs on for a while, so that a near miss is reported with its real time.
_CUTOFF = 1.5
_LONGEST_BLOCK = 40


def next_run(evidence: Evidence, ladder: Ladder) -> Run | None:
    """The run has no id yet; the store gives it one."""
    if not ladder.needs:
        return None
    profile, short = evidence.profile, ladder.needs[0].short_context
    earlier = evidence.short_context if short else evidence.at(ladder.tier)
    return Run(
        cell_id=evidence.cell.id,
        tier_tokens=profile.tiers[0] if short else ladder.tier,
        stage=ladder.stage,
        short_context=short,
        workload=profile.workload,
        steps=_steps(evidence, ladder, earlier),
        nonce=_cached_nonce(earlier),
        cold_cutoff=_cutoff(profile.cold),
        warm_cutoff=_cutoff(profile.warm),
        untimed_limit_ms=profile.untimed_limit_ms,
    )


def still_wanted(run: Run, ladder: Ladder) -> bool:
    """A run is cut short once its tier has failed, or a long block of warm turns has settled it."""
    if run.stage == STAGE_CONFIRM:
        return bool(ladder.needs) and ladder.tier == run.tier_tokens
    rungs = [rung for rung in ladder.rungs if rung.tokens == run.tier_tokens and not run.short_context]
    return not any(all(rung.verdict(climb) == FAIL for climb in rung.rules) for rung in rungs)


def _cached_nonce(earlier: list[pb.Sample]) -> str:
    """There is none after a cancelled cold turn, so that the priming turn shows what a whole prefill costs."""
    last = next((turn for turn in reversed(earlier) if turn.kind != pb.TURN_KIND_LOAD), pb.Sample())
    return "" if (last.kind, last.ending) == (pb.TURN_KIND_COLD, pb.ENDING_CANCELLED) else last.nonce


def _cold_looks_late(evidence: Evidence, tier: int) -> bool:
    was_cancelled = any(turn.ending == pb.ENDING_CANCELLED for turn in evidence.at(tier, pb.TURN_KIND_COLD))
    return was_cancelled or (expected_turn_ms(evidence, pb.TURN_KIND_COLD, tier) or 0) > evidence.profile.cold.turn_ms


def _steps(evidence: Evidence, ladder: Ladder, earlier: list[pb.Sample]) -> list[Step]:
    wanted = {need.step.kind: need.step for need in ladder.needs}
    cold, warm = wanted.get(pb.TURN_KIND_COLD), wanted.get(pb.TURN_KIND_WARM)
    if not cold and not warm:
        return _first_need(ladder.needs[0], wanted.get(pb.TURN_KIND_EDIT))
    # Opening the model empties the cache, so it is done only where the cache is of no use anyway.
    steps = [Step(kind=pb.TURN_KIND_LOAD, count=1)] if cold or not earlier else []
    if cold:
        steps.append(Step(kind=cold.kind, count=1, evidence_before=cold.evidence_before))
        if ladder.stage != STAGE_CONFIRM and _cold_looks_late(evidence, ladder.tier):
            return steps  # a cancelled cold turn empties the cache, so it is filled only after the last of them
    if warm:
        # The warm turns are spread between the cold ones, and so over time and over cache states.
        count = min(_LONGEST_BLOCK, math.ceil(warm.count / (cold.count if cold else 1)))
        steps.append(Step(kind=warm.kind, count=count, evidence_before=warm.evidence_before))
        if not any(turn.kind == pb.TURN_KIND_NEW_SESSION for turn in earlier):
            steps.append(Step(kind=pb.TURN_KIND_NEW_SESSION, count=1))
        is_last_block = ladder.stage == STAGE_CONFIRM and count == warm.count
        if is_last_block and (history := wanted.get(pb.TURN_KIND_HISTORY)):
            steps.append(history)
    return steps


def _first_need(need: Need, edit: Step | None) -> list[Step]:
    """A tier's first probes take the edit along, on the document that they leave in the cache."""
    steps = [_on_document(need.step, need.step.document + offset) for offset in range(need.documents)]
    if edit and need.step.kind == pb.TURN_KIND_PROBE and not need.short_context and not need.step.evidence_before:
        steps.append(_on_document(edit, max(edit.document, steps[-1].document)))
    return steps


def _on_document(step: Step, document: int) -> Step:
    moved = copy.deepcopy(step)
    moved.document = document
    return moved


def _cutoff(budget: Budget) -> Budget:
    return Budget(first_output_ms=budget.first_output_ms * _CUTOFF, turn_ms=budget.turn_ms * _CUTOFF)
