"""The plan of a dry run: the work that a ladder is likely to need, if the cell's answers are right."""

from collections.abc import Sequence
from dataclasses import replace

from ctxcert.text.units import format_tokens
from ctxcert.v1.plan_pb2 import Plan, PlannedWork
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.climb import costs, extras, stored
from ctxcert_aggregator.judge.climb.ladder import Ladder, Rung, apply_gates, climb_ladder, steps_to_try
from ctxcert_aggregator.judge.climb.steps import steps_between, with_steps
from ctxcert_aggregator.judge.evidence import CLIMBS, FAIL, PASS, Climb, Evidence
from ctxcert_aggregator.judge.figures.outlook import SURELY_LATE
from ctxcert_aggregator.judge.figures.speeds import Speeds
from ctxcert_aggregator.judge.maths.counting import SCREEN_WARM, Strictness
from ctxcert_aggregator.judge.tier import Tier
from ctxcert_aggregator.judge.turn_kinds import BESIDE_COLD, COLD, HISTORY, PROBE, TOOL_CALL, WARM
from ctxcert_aggregator.policy.profiles import has_several_users

_NAMES = {Climb.COLD: "cold", Climb.WARM: "warm"}
_TIERS_FOR_A_FORECAST = 2


def rehearse(evidence: Evidence, timed: Sequence[Sample]) -> Plan:
    """Return the plan for a new job with this evidence. `timed` shows the cell's speed, even if it is no evidence."""
    speeds = Speeds(evidence.cell, evidence.profile, timed)
    ladder = climb_ladder(evidence)
    work, claim = _walk(with_steps(evidence, ladder.steps), ladder, speeds)
    if steps := _likely_steps(evidence, ladder, claim):
        finer, claim = _walk(with_steps(evidence, steps), ladder, speeds, has_short_turns=True)
        work += [part for part in finer if part.tier_tokens in steps]
    has_waits = evidence.level == LEVEL_FULL and not has_several_users(evidence.profile)
    if claim and has_waits and (ladder.needs or extras.extra_runs(evidence, ladder)):
        seconds = costs.waits_s(Tier.unreached(evidence, claim), speeds)
        work.append(_part(claim, "waits", "first output by the size of the new text", seconds))
    work = [*_rechecks(evidence, speeds), *work]
    return Plan(
        cell=evidence.cell,
        profile=evidence.profile,
        level=evidence.level,
        stored_samples=len(evidence.samples),
        speeds_from=speeds.source,
        work=work,
        estimate_s=sum(part.estimate_s for part in work),
        likely_context=claim,
    )


def _part(tokens: int, action: str, outlook: str, seconds: float = 0) -> PlannedWork:
    return PlannedWork(tier_tokens=tokens, action=action, outlook=outlook, estimate_s=seconds)


def _likely_steps(evidence: Evidence, ladder: Ladder, claim: int) -> list[int]:
    above = [tokens for tokens in evidence.profile.tiers if tokens > claim]
    if not evidence.profile.refine or ladder.steps or not claim or not above:
        return []
    return steps_between(claim, above[0]) if ladder.needs else steps_to_try(ladder, evidence)


def _rechecks(evidence: Evidence, speeds: Speeds) -> list[PlannedWork]:
    work = []
    for run in stored.first_rechecks(evidence):
        total_ms = speeds.run_start_ms
        for step in run.steps:
            turns = step.count * (run.workload.history_turns if step.kind == HISTORY else 1)
            if step.kind in (COLD, WARM, HISTORY, PROBE, TOOL_CALL, *BESIDE_COLD):
                total_ms += turns * speeds.cost_ms(step.kind, run.tier_tokens)
        work.append(_part(run.tier_tokens, "recheck", "fresh turns against the stored samples", total_ms / 1000))
    return work


def _walk(
    evidence: Evidence, ladder: Ladder, speeds: Speeds, has_short_turns: bool = False
) -> tuple[list[PlannedWork], int]:
    """Go up the tiers and down again as the ladder would. Return the work, and the tier that it is likely to claim."""
    known = {rung.tokens: rung for rung in ladder.rungs}
    unreached = Tier.unreached(evidence, 0)
    climbing = list(CLIMBS)
    work: list[PlannedWork] = []
    passed: list[tuple[Rung, list[Climb]]] = []
    for tokens in evidence.profile.tiers:
        strictness = dict.fromkeys(climbing, Strictness.SCREEN)
        rung = known.get(tokens) or apply_gates(replace(unreached, tokens=tokens, strictness=strictness))
        if rung.is_too_small:
            continue
        part, climbing = _screen(rung, speeds, climbing, tiers_below=len(passed))
        if part:
            work.append(part)
        if not climbing:
            break
        passed.append((rung, climbing))
    if evidence.level != LEVEL_FULL:
        return work, max((rung.tokens for rung, climbs in passed if len(climbs) == len(CLIMBS)), default=0)
    confirming, claim = _confirm(passed, evidence, speeds)
    if confirming and not has_short_turns:
        confirming[0].estimate_s += costs.short_turns_s(unreached, speeds)
    return work + confirming, claim


def _screen(
    rung: Rung, speeds: Speeds, climbing: list[Climb], tiers_below: int
) -> tuple[PlannedWork | None, list[Climb]]:
    """Return the work that screening a tier still needs, if any, and the climbs that are likely to get past it."""
    tier = rung.tier
    still_open = [climb for climb in climbing if not rung.is_settled(climb)]
    if not still_open:
        return _part(rung.tokens, "skip", _why_refused(rung)), []
    shares = {climb: costs.share_of_budget(tier, speeds, climb) for climb in still_open}
    untried = [climb for climb in still_open if rung.verdict(climb) != PASS and not tier.confirms(climb)]
    late = [climb for climb in untried if shares[climb] > 1]
    passing = [climb for climb in still_open if climb not in late]
    if not untried:
        return None, passing
    seconds = 0.0
    if any(climb in passing for climb in untried):
        seconds = costs.screening_s(tier, speeds, passing)
    for climb in late:
        if shares[climb] <= SURELY_LATE or tiers_below < _TIERS_FOR_A_FORECAST:
            seconds += _failing_s(tier, speeds, climb)
    outlook = "likely to pass"
    if late:
        outlook = f"{' and '.join(_NAMES[climb] for climb in late)} turns are likely to be late"
    return _part(rung.tokens, "screen" if seconds else "skip", outlook, seconds), passing


def _failing_s(tier: Tier, speeds: Speeds, climb: Climb) -> float:
    """Return the time that it takes to see that a climb's turns are late."""
    if climb == Climb.WARM:
        return SCREEN_WARM.clean * speeds.cost_ms(WARM, tier.tokens) / 1000
    turns = 1 if tier.tokens == tier.profile.tiers[-1] else 2
    return turns * speeds.cost_ms(COLD, tier.tokens) / 1000


def _why_refused(rung: Rung) -> str:
    sentences = [finding.sentence for _, finding in rung.checks if finding.verdict == FAIL or finding.code]
    return sentences[0] if sentences else f"{format_tokens(rung.tokens)} is not reached"


def _confirm(
    passed: list[tuple[Rung, list[Climb]]], evidence: Evidence, speeds: Speeds
) -> tuple[list[PlannedWork], int]:
    """Return the work of coming down until both climbs are confirmed at one tier, and that tier."""
    work = []
    unconfirmed = list(CLIMBS)
    for rung, climbs in reversed(passed):
        is_both = len(climbs) == len(CLIMBS)
        if not is_both and climbs[0] not in unconfirmed:
            continue
        strictness = dict.fromkeys(climbs, Strictness.CONFIRM)
        tier = replace(Tier.unreached(evidence, rung.tokens), strictness=strictness)
        is_screened = all(rung.verdict(climb) == PASS for climb in climbs)
        holding = climbs
        if not is_screened or not _is_confirmed(replace(tier, certifies=is_both)):
            holding = [climb for climb in climbs if costs.rounds_for_margin(tier, speeds, climb)]
            outlook = "likely to pass" if holding == climbs else "likely to be too close to the budget"
            if not is_both:
                outlook = f"{_NAMES[climbs[0]]} turns alone; {outlook}"
            work.append(_part(rung.tokens, "confirm", outlook, costs.confirming_s(tier, speeds, climbs)))
        if len(holding) == len(CLIMBS):
            return work, rung.tokens
        unconfirmed = [climb for climb in unconfirmed if climb not in holding]
    return work, 0


def _is_confirmed(tier: Tier) -> bool:
    rung = apply_gates(tier)
    return all(rung.confirmed(climb) for climb in rung.climbs)
