"""Checking an earlier job's samples against fresh turns, before anything rests on them.

The backend may have been restarted with other settings, and nothing else need show it. So the highest tier that the
stored samples support is tried again, and so is the lowest that they fail.
"""

import enum
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ctxcert.answers.lifecycle import claim_of
from ctxcert.messages import label, measured
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.run_pb2 import STAGE_SCREEN, Run, Step
from ctxcert.v1.sample_pb2 import Sample, TurnKind
from ctxcert_aggregator.judge.climb.attempts import interruption
from ctxcert_aggregator.judge.climb.ladder import Rung, apply_gates, climb_ladder
from ctxcert_aggregator.judge.climb.plan import run_of
from ctxcert_aggregator.judge.climb.rounds import new_document
from ctxcert_aggregator.judge.evidence import CLIMBS, FAIL, PASS, Climb, Evidence, PastRun
from ctxcert_aggregator.judge.gates.table import GATES
from ctxcert_aggregator.judge.gates.tool_calls import LEAST_TRIALS
from ctxcert_aggregator.judge.maths.counting import Strictness
from ctxcert_aggregator.judge.samples import noise
from ctxcert_aggregator.judge.samples.probes import DEPTHS, PROBE_KINDS, Baseline, score_probes
from ctxcert_aggregator.judge.samples.scoring import Flaw, ScoredTurn, TimeFigure, count_hits, count_misses
from ctxcert_aggregator.judge.samples.tool_trials import score_trials
from ctxcert_aggregator.judge.tier import Tier
from ctxcert_aggregator.judge.turn_kinds import (
    BESIDE_COLD,
    COLD,
    EDIT,
    HISTORY,
    LOAD,
    PROBE,
    TIMED,
    TOOL_CALL,
    WARM,
    Kind,
)

_LEAST_CHANGE = 1.15
_ENOUGH_FOR_A_DEVIATION = 5
_LEAST_CHANGE_FROM_FEW = 1.25
_DEVIATIONS = 4
_TURNS_TO_DISAGREE = 2  # one slow turn, or one lost cache, can be chance
_CLEAR_LEAD = 2.5  # in standard errors
_TRIES = 3
# In the order of a run's steps.
_COUNTS = {LOAD: 1, COLD: 1, WARM: 2, PROBE: DEPTHS * len(PROBE_KINDS), TOOL_CALL: LEAST_TRIALS, EDIT: 3, HISTORY: 1}
_COUNTS |= dict.fromkeys(BESIDE_COLD, 1)


class Change(enum.Enum):
    WORSE = enum.auto()
    BETTER = enum.auto()
    UNKNOWN = enum.auto()  # no fresh turn could be taken


@dataclass(frozen=True)
class Disagreement:
    """Why the stored samples may not be used."""

    change: Change
    sentence: str


def recheck(evidence: Evidence) -> Run | Disagreement | None:
    """Return the run of fresh turns that is still needed, or why they disagree. With None, the ladder may go on."""
    stored = evidence.stored
    if not stored.samples or _only_judged_again(evidence):
        return None
    rungs = _stored_rungs(stored)
    outcome = _recheck_support(evidence, rungs) or _recheck_failure(evidence, rungs)
    if isinstance(outcome, Run) and (error := interruption(evidence)):
        return Disagreement(Change.UNKNOWN, f"no fresh turn could be taken: {error.message}")
    return outcome


def first_rechecks(evidence: Evidence) -> list[Run]:
    """Return the runs of fresh turns with which a new job begins, if they all agree."""
    if not evidence.stored.samples:
        return []
    rungs = _stored_rungs(evidence.stored)
    outcomes = [_recheck_support(evidence, rungs), _recheck_failure(evidence, rungs)]
    return [outcome for outcome in outcomes if isinstance(outcome, Run)]


def may_be_recheck(run: Run, evidence: Evidence) -> bool:
    """Return whether a run may be one of fresh turns. It must not be stopped for a failure in the stored samples."""
    return run.stage == STAGE_SCREEN and bool(evidence.stored.at(run.tier_tokens))


def _only_judged_again(evidence: Evidence) -> bool:
    """Return whether a changed profile is settled by a record's own samples, and none of its claims rises."""
    earlier = evidence.rejudged
    if earlier is None or len(evidence.runs) > evidence.stored_runs:
        return False
    ladder = climb_ladder(evidence)
    if ladder.needs or evidence.level > earlier.level:
        return False
    confirmed = evidence.level == LEVEL_FULL
    claims = {Climb.COLD: earlier.cold_context, Climb.WARM: earlier.warm_context, Climb.BOTH: claim_of(earlier)}
    return all(ladder.highest(climb, confirmed) <= claim for climb, claim in claims.items())


def _stored_rungs(stored: Evidence) -> list[Rung]:
    """Return the tiers that the stored samples reach, and those that they would once a gap below has been measured."""
    ladder = climb_ladder(stored)
    if not ladder.needs or ladder.stage != STAGE_SCREEN:
        return ladder.rungs
    gap = ladder.rungs[-1].tier
    above = [tokens for tokens in stored.profile.tiers if tokens > gap.tokens and stored.at(tokens)]
    return [*ladder.rungs, *(apply_gates(replace(gap, tokens=tokens)) for tokens in above)]


def _recheck_support(evidence: Evidence, rungs: Sequence[Rung]) -> Run | Disagreement | None:
    """Try the highest supported tier. The first runs there decide; what later ones show is for the gates to judge."""
    supported = _highest_support(rungs)
    if supported is None:
        return None
    rung, kinds = supported
    # No fact shows a server's tool-call parser, so stored trials need fresh ones too.
    has_trials = score_trials(evidence.stored.samples).count > 0
    runs = _fresh_runs(evidence, rung.tokens)
    for count in range(1, len(runs) + 1):
        fresh = _tier_of(rung, evidence.fresh, _samples_of(evidence, runs[:count]))
        if disagreement := _disagreement(rung, fresh, kinds):
            return disagreement
        lacks_trials = has_trials and score_trials(fresh.samples()).count < LEAST_TRIALS
        if all(_agrees(rung, fresh, kind) for kind in kinds) and not lacks_trials:
            return None
    if _tries(runs) >= _TRIES:
        return Disagreement(Change.UNKNOWN, f"too few fresh turns at {format_tokens(rung.tokens)} counted")
    return _fresh_run(evidence, rung.tokens, [*kinds, TOOL_CALL] if has_trials else kinds)


def _disagreement(rung: Rung, fresh: Tier, kinds: Sequence[Kind]) -> Disagreement | None:
    where = f"at {format_tokens(rung.tokens)}"
    for gate in GATES:
        if any(rung.verdict(climb) == FAIL for climb in gate.stops):
            continue
        finding = gate.check(fresh)
        if finding and finding.verdict == FAIL:
            return Disagreement(Change.WORSE, f"fresh turns {where} failed the gate {gate.name}")
    for kind in kinds:
        name = label(TurnKind, kind)
        if count_misses(fresh.scored(kind)):
            return Disagreement(Change.WORSE, f"a fresh {name} turn {where} missed its budget")
        doubts = [doubt for doubt in _doubts(rung, fresh, kind) if doubt]
        if len(doubts) >= _TURNS_TO_DISAGREE and not _agrees(rung, fresh, kind):
            return Disagreement(doubts[-1].change, f"fresh {name} turns {where} {doubts[-1].sentence}")
    return None


def _agrees(rung: Rung, fresh: Tier, kind: Kind) -> bool:
    return None in _doubts(rung, fresh, kind)


def _doubts(rung: Rung, fresh: Tier, kind: Kind) -> list[Disagreement | None]:
    """Return the doubt that each fresh turn of a kind raises, for the turns that show anything."""
    turns = [turn for turn in fresh.scored(kind) if turn.hit or turn.only_flaw_is(Flaw.NOT_REUSED)]
    return [_doubt(turn, rung.tier) for turn in turns]


def _highest_support(rungs: Sequence[Rung]) -> tuple[Rung, list[Kind]] | None:
    """Return the highest tier whose stored turns could count towards a claim, and the kinds of turn to take there.

    A tier that may hold for both climbs goes before one that may hold for only one of them.
    """
    for kinds in ([COLD, WARM], [WARM], [COLD]):
        for rung in reversed(rungs):
            if all(_may_count(rung, kind) for kind in kinds):
                return rung, kinds
    return None


def _may_count(rung: Rung, kind: Kind) -> bool:
    climb = TIMED[kind].climb
    return climb in rung.climbs and not rung.is_settled(climb) and count_hits(rung.tier.scored(kind)) > 0


def _doubt(turn: ScoredTurn, stored: Tier) -> Disagreement | None:
    """Return how a fresh turn differs from the stored ones, or None if it agrees with them."""
    if not turn.hit or (turn.sample.kind == WARM and _looks_cold(turn.sample, stored)):
        return Disagreement(Change.WORSE, "did not reuse the stable context")
    faster = None
    for figure in TimeFigure:
        took_ms = turn.figures[figure]
        times = noise.times_of(stored.scored(turn.sample.kind), figure)
        if not took_ms or not times:
            continue
        usual_ms = statistics.median(times)
        figures = f"with a {noise.FIGURE_NAMES[figure]} of {format_ms(took_ms)} against {format_ms(usual_ms)}"
        if _is_clearly_over(took_ms, usual_ms, times, figure, stored):
            return Disagreement(Change.WORSE, f"were slower, {figures}")
        if _is_clearly_over(usual_ms, took_ms, times, figure, stored):
            faster = Disagreement(Change.BETTER, f"were faster, {figures}")
    return faster


def _looks_cold(turn: Sample, stored: Tier) -> bool:
    """Return whether a warm turn computed more like the stored cold turns than like the warm ones.

    By itself, a small context that was lost looks like one block of a cache, and a quick prefill looks like reuse.
    """
    field = "prefilled_tokens" if turn.HasField("prefilled_tokens") else "prefill_ms"
    usual = {}
    for kind in (COLD, WARM):
        values = [value for each in stored.scored(kind) if each.hit and (value := measured(each.sample, field))]
        if not values:
            return False
        usual[kind] = statistics.median(values)
    if usual[COLD] < _LEAST_CHANGE_FROM_FEW * usual[WARM]:
        return False
    return (measured(turn, field) or 0) > (usual[COLD] + usual[WARM]) / 2


def _is_clearly_over(
    slower_ms: float, faster_ms: float, stored_ms: Sequence[float], figure: TimeFigure, stored: Tier
) -> bool:
    least_factor = _LEAST_CHANGE if len(stored_ms) >= _ENOUGH_FOR_A_DEVIATION else _LEAST_CHANGE_FROM_FEW
    # A kind of turn may have one sample. Time per token shows the host's jitter in all kinds together.
    per_token_ms = [took_ms for kind in TIMED for took_ms in noise.times_of(stored.scored(kind), TimeFigure.DECODE)]
    deviation = max(noise.robust_deviation(times) for times in (stored_ms, per_token_ms) if times)
    factor = max(least_factor, math.exp(_DEVIATIONS * deviation))
    least_ms = noise.least_difference_ms(figure, stored.profile.workload.output_tokens)
    return slower_ms > faster_ms * factor and slower_ms > faster_ms + least_ms


def _recheck_failure(evidence: Evidence, rungs: Sequence[Rung]) -> Run | Disagreement | None:
    """Try the lowest failed tier once more. A failure that took many turns to show cannot be undone by a few."""
    rung = next((rung for rung in rungs if rung.failures), None)
    if rung is None:
        return None
    failed = {check.gate.name for check in rung.failures}
    if "isolation" in failed:
        return None  # a leak is often a race, which clean turns do not disprove
    if "quality" in failed and rung.tier.baseline.probes and not rung.tier.baseline.kinds:
        return _recheck_short_context(evidence)
    if not rung.tier.samples():
        return None  # the failure follows from the cell's facts, or from the tiers below
    kinds = _kinds_behind(rung)
    runs = [past for past in _fresh_runs(evidence, rung.tokens) if _has_steps(past.run, kinds)]
    # A run that had to make way is no longer this job's, and may not have got far enough.
    tried = [past for past in runs if not past.earlier_job and _samples_of(evidence, [past])]
    if not tried:
        return _fresh_run(evidence, rung.tokens, kinds) if _tries(runs) < _TRIES else None
    fresh = _tier_of(rung, evidence.fresh, _samples_of(evidence, tried[:1]))
    if _is_faster(rung, fresh) or _answers_better(rung, fresh) or _passes_like_for_like(rung, fresh):
        names = ", ".join(sorted(failed))
        return Disagreement(Change.BETTER, f"{format_tokens(rung.tokens)} had failed {names}, and now does better")
    return None


def _kinds_behind(rung: Rung) -> list[Kind]:
    """Return the kinds of turn that can show whether a tier still fails."""
    late = [kind for kind in TIMED if count_misses(rung.tier.scored(kind))]
    if late and all(check.gate.name in set(TimeFigure) for check in rung.failures):
        return late
    return [kind for kind in _COUNTS if kind == COLD or (kind != LOAD and rung.tier.samples(kind))]


def _is_faster(rung: Rung, fresh: Tier) -> bool:
    """Return whether a kind of turn that was late is now on time, and clearly faster than it usually was."""
    for kind in TIMED:
        stored = rung.tier.scored(kind)
        turns = fresh.scored(kind)
        if count_misses(turns) or not count_hits(turns):
            continue
        for figure in {figure for turn in stored for figure in turn.missed}:
            before = noise.times_of(stored, figure)
            after = noise.times_of(turns, figure)
            if after and _is_clearly_over(
                statistics.median_low(before), statistics.median(after), before, figure, rung.tier
            ):
                return True
    return False


def _answers_better(rung: Rung, fresh: Tier) -> bool:
    if all(check.gate.name != "quality" for check in rung.failures):
        return False
    kinds = rung.tier.baseline.kinds
    before = score_probes(rung.tier.samples()).of_kinds(kinds)
    after = score_probes(fresh.samples()).of_kinds(kinds)
    return noise.lead(after.score(), before.score()) > _CLEAR_LEAD


def _passes_like_for_like(rung: Rung, fresh: Tier) -> bool:
    """Return whether a gate passes on the fresh turns, although as many of the stored ones were enough to fail it."""
    left = Counter(sample.kind for sample in fresh.samples())
    first_turns = []
    for sample in rung.tier.samples():
        left[sample.kind] -= 1
        if left[sample.kind] >= 0:
            first_turns.append(sample)
    as_many = _tier_of(rung, rung.tier.evidence, first_turns)
    for check in rung.failures:
        before = check.gate.check(as_many)
        after = check.gate.check(fresh)
        if check.gate.name in set(TimeFigure) or before is None or before.verdict != FAIL:
            continue
        if after is None or after.verdict == PASS:
            return True
    return False


def _recheck_short_context(evidence: Evidence) -> Run | Disagreement | None:
    """Ask again a model that could answer no kind of probe even at short context."""
    after = score_probes(evidence.fresh.short_context)
    tries = sum(1 for past in evidence.fresh.runs if past.run.short_context)
    if not after and tries < _TRIES:
        return run_of(
            evidence, evidence.profile.tiers[0], _steps([PROBE], new_document(evidence, None)), short_context=True
        )
    if noise.lead(after.score(), score_probes(evidence.stored.short_context).score()) > _CLEAR_LEAD:
        return Disagreement(Change.BETTER, "no kind of probe had worked, and the model now does better")
    return None


def _fresh_runs(evidence: Evidence, tier: int) -> list[PastRun]:
    return [past for past in evidence.fresh.runs if past.run.tier_tokens == tier and not past.run.short_context]


def _samples_of(evidence: Evidence, runs: Sequence[PastRun]) -> list[Sample]:
    run_ids = {past.run.id for past in runs}
    return [sample for sample in evidence.fresh.samples if sample.run_id in run_ids]


def _has_steps(run: Run, kinds: Sequence[Kind]) -> bool:
    return {step.kind for step in run.steps}.issuperset(kinds)


def _tier_of(rung: Rung, evidence: Evidence, samples: Sequence[Sample]) -> Tier:
    """Return a rung's tier with only these samples, from the stored or the fresh evidence.

    The other tiers keep their stored samples, which show the model's own score and the kind of cache.
    """
    stored = rung.tier.evidence
    others = [sample for sample in stored.samples if sample.short_context or sample.tier_tokens != rung.tokens]
    if evidence is not stored:
        others = [sample for sample in others if not sample.HasField("error")]
    narrowed = replace(evidence, profile=stored.profile, samples=[*others, *samples], level=LEVEL_QUICK)
    return Tier(narrowed, rung.tokens, Baseline(narrowed), dict.fromkeys(CLIMBS, Strictness.SCREEN))


def _tries(runs: Sequence[PastRun]) -> int:
    return sum(1 for past in runs if not past.earlier_job)


def _fresh_run(evidence: Evidence, tier: int, kinds: Sequence[Kind]) -> Run:
    return run_of(evidence, tier, _steps([LOAD, *kinds], new_document(evidence, tier)))


def _steps(kinds: Sequence[Kind], document: int) -> list[Step]:
    return [
        Step(kind=kind, count=count, document=document, probe_kinds=PROBE_KINDS if kind == PROBE else [])
        for kind, count in _COUNTS.items()
        if kind in kinds
    ]
