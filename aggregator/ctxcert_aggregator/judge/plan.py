"""Turning the ladder's needs into the next run."""

import copy
import math
from collections.abc import Mapping, Sequence

from ctxcert.v1.policy_pb2 import Budget
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Run, Step
from ctxcert.v1.sample_pb2 import ENDING_CANCELLED, Sample
from ctxcert_aggregator.judge.evidence import FAIL, Evidence
from ctxcert_aggregator.judge.forecast import expected_turn_ms
from ctxcert_aggregator.judge.ladder import Ladder
from ctxcert_aggregator.judge.tier import Need
from ctxcert_aggregator.judge.turn_kinds import COLD, EDIT, HISTORY, LOAD, NEW_SESSION, PROBE, WARM, Kind

# A late turn runs on for a while, so that a near miss is reported with its real time.
_CUTOFF = 1.5
_MOST_WARM_TURNS_IN_A_RUN = 40


def next_run(evidence: Evidence, ladder: Ladder) -> Run | None:
    """Return the run to do next, or None when the ladder is finished. The store gives it its id."""
    if not ladder.needs:
        return None
    profile = evidence.profile
    short_context = ladder.needs[0].short_context
    if short_context:
        tier = profile.tiers[0]
        earlier = evidence.short_context
    else:
        tier = ladder.tier
        earlier = evidence.at(tier)
    return Run(
        cell_id=evidence.cell.id,
        tier_tokens=tier,
        stage=ladder.stage,
        short_context=short_context,
        workload=profile.workload,
        steps=_steps(evidence, ladder, earlier),
        nonce=_cached_nonce(earlier),
        cold_cutoff=_cutoff(profile.cold),
        warm_cutoff=_cutoff(profile.warm),
        untimed_limit_ms=profile.untimed_limit_ms,
    )


def still_wanted(run: Run, ladder: Ladder) -> bool:
    """Return whether a run should go on. It should not once its tier has failed, or has been confirmed."""
    if run.stage == STAGE_CONFIRM:
        return bool(ladder.needs) and ladder.tier == run.tier_tokens
    if run.short_context:
        return True
    for rung in ladder.rungs:
        if rung.tokens == run.tier_tokens:
            return any(rung.verdict(climb) != FAIL for climb in rung.climbs)
    return True


def _cached_nonce(earlier: Sequence[Sample]) -> str:
    """Return the nonce of the stable context that the last turn left in the cache.

    After a cancelled cold turn there is none, so that the priming turn shows what a whole prefill costs.
    """
    turns = [sample for sample in earlier if sample.kind != LOAD]
    if not turns:
        return ""
    last = turns[-1]
    if last.kind == COLD and last.ending == ENDING_CANCELLED:
        return ""
    return last.nonce


def _steps(evidence: Evidence, ladder: Ladder, earlier: Sequence[Sample]) -> list[Step]:
    """Return the run's steps. Cold and warm turns come first and share runs; any other need gets a run of its own."""
    wanted = {need.step.kind: need.step for need in ladder.needs}
    if COLD not in wanted and WARM not in wanted:
        return _steps_for(ladder.needs[0], wanted.get(EDIT))
    steps = []
    # Opening the model empties the cache, so it is done only where the cache is of no use anyway.
    if COLD in wanted or not earlier:
        steps.append(Step(kind=LOAD, count=1))
    if COLD in wanted:
        steps.append(Step(kind=COLD, count=1, evidence_before=wanted[COLD].evidence_before))
        if ladder.stage != STAGE_CONFIRM and _cold_looks_late(evidence, ladder.tier):
            return steps  # a cancelled cold turn empties the cache, so it is filled only after the last of them
    if WARM in wanted:
        steps += _warm_steps(wanted, earlier, confirming=ladder.stage == STAGE_CONFIRM)
    return steps


def _cold_looks_late(evidence: Evidence, tier: int) -> bool:
    if any(sample.ending == ENDING_CANCELLED for sample in evidence.at(tier, COLD)):
        return True
    expected_ms = expected_turn_ms(evidence, COLD, tier)
    return expected_ms is not None and expected_ms > evidence.profile.cold.turn_ms


def _warm_steps(wanted: Mapping[Kind, Step], earlier: Sequence[Sample], confirming: bool) -> list[Step]:
    """Return one block of warm turns, and what follows it while the cache is warm.

    The warm turns are spread between the cold ones, and so over time and over states of the cache.
    """
    warm = wanted[WARM]
    blocks = wanted[COLD].count if COLD in wanted else 1
    count = min(_MOST_WARM_TURNS_IN_A_RUN, math.ceil(warm.count / blocks))
    steps = [Step(kind=WARM, count=count, evidence_before=warm.evidence_before)]
    if not any(sample.kind == NEW_SESSION for sample in earlier):
        steps.append(Step(kind=NEW_SESSION, count=1))
    is_last_block = confirming and count == warm.count
    if is_last_block and HISTORY in wanted:
        steps.append(wanted[HISTORY])
    return steps


def _steps_for(need: Need, edit: Step | None) -> list[Step]:
    """Return the steps for one need. A tier's first probes take the edit along, on the document they leave cached."""
    steps = [_on_document(need.step, need.step.document + offset) for offset in range(need.documents)]
    is_first_probes = need.step.kind == PROBE and not need.short_context and not need.step.evidence_before
    if edit and is_first_probes:
        steps.append(_on_document(edit, max(edit.document, steps[-1].document)))
    return steps


def _on_document(step: Step, document: int) -> Step:
    moved = copy.deepcopy(step)
    moved.document = document
    return moved


def _cutoff(budget: Budget) -> Budget:
    return Budget(first_output_ms=budget.first_output_ms * _CUTOFF, turn_ms=budget.turn_ms * _CUTOFF)
