"""The ladder: screen each tier, confirm the highest in rounds, and step down if that fails.

It keeps no state. The position is worked out from the evidence each time, so a new budget, a restart and
a resumed job all take the same path.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ctxcert.v1.bundle_pb2 import Basis
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Verdict
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, STAGE_SCREEN, Stage
from ctxcert_aggregator.judge.climb import renewal
from ctxcert_aggregator.judge.climb.attempts import interruption, is_stuck
from ctxcert_aggregator.judge.climb.steps import GATES_OF_CHANCE, has_stalled, measured_steps, steps_between, with_steps
from ctxcert_aggregator.judge.evidence import CLIMBS, FAIL, INCONCLUSIVE, NOT_RUN, PASS, Climb, Evidence
from ctxcert_aggregator.judge.figures.credit import PassOnCredit, without_credit
from ctxcert_aggregator.judge.figures.tally import tally_of
from ctxcert_aggregator.judge.gates import stability
from ctxcert_aggregator.judge.gates.table import GATES, Gate
from ctxcert_aggregator.judge.maths.counting import Strictness
from ctxcert_aggregator.judge.tier import TOO_SMALL, Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import CONFIRMED_BY, TIMED, Kind


class Check(NamedTuple):
    """A gate, and what it found at one tier."""

    gate: Gate
    finding: Finding


@dataclass(frozen=True)
class Rung:
    """A tier that at least one climb has reached, with what the gates found there."""

    tier: Tier
    checks: list[Check]

    @property
    def tokens(self) -> int:
        return self.tier.tokens

    @property
    def climbs(self) -> list[Climb]:
        """The climbs that reached this tier."""
        return list(self.tier.strictness)

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.finding.verdict == FAIL]

    @property
    def is_too_small(self) -> bool:
        """Whether the tier has no room for the workload. It then says nothing for or against a larger one."""
        return not self.failures and any(check.finding.code == TOO_SMALL for check in self.checks)

    def verdict(self, climb: Climb) -> Verdict.ValueType:
        """Return a climb's verdict here. It passes only if every gate that can stop it has passed."""
        if climb not in self.tier.strictness:
            return NOT_RUN
        verdicts = {check.finding.verdict for check in self.checks if climb in check.gate.stops}
        if FAIL in verdicts:
            return FAIL
        if NOT_RUN in verdicts:
            return NOT_RUN
        if verdicts == {PASS}:
            return PASS
        return INCONCLUSIVE

    def is_settled(self, climb: Climb) -> bool:
        """Return whether a climb has ended here: it failed, was too close to call, or was forecast to fail."""
        findings = [check.finding for check in self.checks if climb in check.gate.stops]
        return any(finding.verdict == FAIL or finding.code for finding in findings)

    def confirmed(self, climb: Climb) -> bool:
        return self.verdict(climb) == PASS and self.tier.confirms(climb)


@dataclass
class Ladder:
    rungs: list[Rung] = field(default_factory=list)  # the tiers reached, ascending
    # What to measure next, most urgent first. Empty when the ladder is finished.
    needs: list[Need] = field(default_factory=list)
    tier: int = 0  # at which all of the needs are
    stage: Stage.ValueType = STAGE_SCREEN
    basis: Basis | None = None  # when its only rung is a round that is held against this confirmation
    steps: Sequence[int] = ()  # the sizes that `refine` has added to the profile's tiers

    def highest(self, climb: Climb, confirmed: bool = False) -> int:
        """Return the highest tier that a climb passed, with all below it, or 0. For BOTH, both passed that one tier."""
        if self.basis and not self.needs:
            return self.basis.record.certified_context
        climbs = [each for each in CLIMBS if each in climb]
        highest = 0
        for rung in self.rungs:
            if rung.is_too_small:
                continue
            if any(rung.verdict(each) != PASS for each in climbs):
                break
            if not confirmed or all(rung.confirmed(each) for each in climbs):
                highest = rung.tokens
        return highest


def climb_ladder(evidence: Evidence) -> Ladder:
    """Judge the tiers as far as the evidence goes, and say what to measure next."""
    can_measure = interruption(evidence) is None
    if can_measure and (renewing := _renew(evidence)):
        return renewing
    ladder = _climb(evidence, can_measure)
    if ladder.needs or not evidence.profile.refine:
        return ladder
    # The steps come only after the profile's own tiers, so they give no cell a further chance at its first claim.
    steps = sorted({*steps_to_try(ladder, evidence), *measured_steps(evidence)})
    if not steps:
        return ladder
    finer = _climb(with_steps(evidence, steps), can_measure)
    claim = _claim(ladder, evidence)
    # The tier that is still being measured may yet show that its late turns are the usual ones.
    decided = [rung for rung in finer.rungs if rung.tokens in steps and rung.tokens != finer.tier]
    if any(_was_refused_by_chance(rung) for rung in decided if rung.tokens > claim):
        return ladder  # the other steps would have the same trouble, and one of them might be lucky
    return replace(finer, steps=steps)


def _claim(ladder: Ladder, evidence: Evidence) -> int:
    return ladder.highest(Climb.BOTH, confirmed=evidence.level == LEVEL_FULL)


def _was_refused(rung: Rung) -> bool:
    return any(rung.is_settled(climb) for climb in rung.climbs)


def _was_refused_by_chance(rung: Rung) -> bool:
    if not _was_refused(rung):
        return False
    return has_stalled(rung.tier) or any(check.gate.name in GATES_OF_CHANCE for check in rung.failures)


def steps_to_try(ladder: Ladder, evidence: Evidence) -> list[int]:
    """Return the steps above a finished ladder's claim, if its next tier was refused for its size."""
    claim = _claim(ladder, evidence)
    above = next((rung for rung in ladder.rungs if rung.tokens > claim), None)
    if not claim or above is None or not _was_refused(above) or _was_refused_by_chance(above):
        return []
    return steps_between(claim, above.tokens)


def _climb(evidence: Evidence, can_measure: bool) -> Ladder:
    ladder = _screen(evidence, can_measure)
    findings = (check.finding for rung in ladder.rungs for check in rung.checks)
    if not ladder.needs and any(isinstance(finding, PassOnCredit) for finding in findings):
        return _climb(without_credit(evidence), can_measure)
    if ladder.needs or evidence.level != LEVEL_FULL:
        return ladder
    return _confirm(evidence, ladder.rungs, can_measure)


def _renew(evidence: Evidence) -> Ladder | None:
    """Judge one round at the tier of an earlier confirmation. Return None if the whole ladder has to be climbed."""
    basis = evidence.basis
    if basis is None or evidence.level != LEVEL_FULL:
        return None
    steps = [tier.tokens for tier in basis.record.tiers if tier.tokens not in evidence.profile.tiers]
    evidence = with_steps(without_credit(evidence), steps)
    tokens = basis.record.certified_context
    tier = replace(Tier.unreached(evidence, tokens), strictness=dict.fromkeys(CLIMBS, Strictness.SCREEN))
    if not renewal.round_agrees(tier, basis):
        return None
    lower_tiers = [replace(tier, tokens=lower) for lower in evidence.profile.tiers if lower < tokens]
    if any(apply_gates(lower).failures for lower in lower_tiers):
        return None
    rung = apply_gates(tier)
    if _both_pass(rung):
        rung = Rung(tier, rung.checks + _checks_of_the_host(tier, basis))
    if len(_open_climbs(rung)) == len(CLIMBS) and (needs := _needs(rung)):
        return Ladder([rung], needs, tier=tokens, stage=STAGE_CONFIRM, basis=basis, steps=steps)
    if not _both_pass(rung) or (renewal.takes_own_load(basis) and not renewal.holds_under_load(tier, basis)):
        return None
    return Ladder([rung], basis=basis, steps=steps)


def _checks_of_the_host(tier: Tier, basis: Basis) -> list[Check]:
    """Apply the parts of confirming that no basis can stand in for.

    These are the clean turns after a restart and, if the basis is another node's, this one's stalls and its load.
    """
    confirming = replace(tier, strictness=dict.fromkeys(CLIMBS, Strictness.CONFIRM))
    tiers = {"stalls": confirming} if basis.of_other_node else {}
    if renewal.takes_own_load(basis):
        tiers["load"] = replace(tier, certifies=True)
    findings = [(gate, gate.check(tiers[gate.name])) for gate in GATES if gate.name in tiers]
    checks = [Check(gate, finding) for gate, finding in findings if finding]
    [gate] = [gate for gate in GATES if gate.check is stability.check]
    steadiness = stability.check(confirming)
    if steadiness.verdict != PASS:
        checks.append(Check(gate, steadiness))
    return checks


def _both_pass(rung: Rung) -> bool:
    return all(rung.verdict(climb) == PASS for climb in CLIMBS)


def _screen(evidence: Evidence, can_measure: bool) -> Ladder:
    """Go up the tiers until one needs measuring or both climbs have stopped."""
    unreached = Tier.unreached(evidence, 0)
    climbing = list(CLIMBS)
    rungs = []
    for tokens in evidence.profile.tiers:
        if evidence.ceiling and tokens > evidence.ceiling:
            break
        strictness = dict.fromkeys(climbing, Strictness.SCREEN)
        rung = apply_gates(replace(unreached, tokens=tokens, strictness=strictness))
        rungs.append(rung)
        if rung.is_too_small:
            continue
        if can_measure and (needs := _needs(rung)):
            # A round may raise a doubt that even screening has to settle. The next rounds do that.
            in_rounds = evidence.level == LEVEL_FULL and all(_was_confirming(rung.tier, climb) for climb in CLIMBS)
            return Ladder(rungs, needs, tier=tokens, stage=STAGE_CONFIRM if in_rounds else STAGE_SCREEN)
        climbing = [climb for climb in climbing if rung.verdict(climb) == PASS]
        if not climbing:
            break
    return Ladder(rungs)


def _confirm(evidence: Evidence, screened_rungs: list[Rung], can_measure: bool) -> Ladder:
    """Come down from the highest tier until both climbs are confirmed at one tier.

    On the way, a climb that got further than the other is confirmed alone at its own highest tier.
    """
    rungs = list(screened_rungs)
    unconfirmed = list(CLIMBS)
    for index, screened in reversed(list(enumerate(screened_rungs))):
        rung = _confirm_tier(screened, unconfirmed)
        if not can_measure:
            # A climb that can no longer be confirmed stays what it is: screened.
            decided = [climb for climb in rung.climbs if rung.confirmed(climb) or rung.is_settled(climb)]
            strictness = {climb: rung.tier.strictness[climb] for climb in decided}
            rung = _judge_again(screened, strictness, certifies=rung.tier.certifies and len(decided) == len(CLIMBS))
        elif rung is not screened and (needs := _needs(rung)):
            return Ladder(rungs, needs, tier=rung.tokens, stage=STAGE_CONFIRM)
        rungs[index] = rung
        if all(rung.confirmed(climb) for climb in CLIMBS):
            break
        unconfirmed = [climb for climb in unconfirmed if not rung.confirmed(climb)]
    return Ladder(rungs)


def _confirm_tier(screened: Rung, unconfirmed: list[Climb]) -> Rung:
    """Judge a tier strictly: for both climbs if both may pass, and else for one that has no confirmed tier yet."""
    passed = [climb for climb in CLIMBS if screened.verdict(climb) == PASS]
    candidates = [climb for climb in passed if climb in unconfirmed]
    if len(passed) == len(CLIMBS):
        both = _judge_again(screened, _confirming(screened.tier, passed), certifies=True)
        still_open = _open_climbs(both)
        if len(still_open) != 1:
            return both
        candidates = [climb for climb in passed if climb in unconfirmed or climb not in still_open]
    if not candidates:
        return screened
    return _judge_again(screened, _confirming(screened.tier, candidates), certifies=False)


def apply_gates(tier: Tier) -> Rung:
    """Apply every gate that can stop one of the climbs that reached the tier."""
    can_stop = {stops: any(climb in stops for climb in tier.strictness) for stops in (*CLIMBS, Climb.BOTH)}
    checks = []
    for gate in GATES:
        if not can_stop[gate.stops]:
            continue
        if finding := gate.check(tier):
            checks.append(Check(gate, finding))
    return Rung(tier, checks)


def _judge_again(rung: Rung, stricter: Mapping[Climb, Strictness], certifies: bool) -> Rung:
    return apply_gates(replace(rung.tier, strictness={**rung.tier.strictness, **stricter}, certifies=certifies))


def _was_confirming(tier: Tier, climb: Climb) -> bool:
    return tier.was_confirming(CONFIRMED_BY[climb])


def _confirming(tier: Tier, climbs: list[Climb]) -> dict[Climb, Strictness]:
    """Return how strictly to confirm each climb: more so if its own count has already failed a higher tier."""
    higher = [tier.at(tokens) for tokens in tier.profile.tiers if tokens > tier.tokens]
    strictness = {}
    for climb in climbs:
        kind = CONFIRMED_BY[climb]
        was_unlucky = any(_was_confirming(each, climb) and _failed_its_count(each, kind) for each in higher)
        strictness[climb] = Strictness.CONFIRM_AGAIN if was_unlucky else Strictness.CONFIRM
    return strictness


def _failed_its_count(tier: Tier, kind: Kind) -> bool:
    tally = tally_of(tier, kind)
    return TIMED[kind].rules[Strictness.CONFIRM].fails(tally.count, tally.misses)


def _open_climbs(rung: Rung) -> list[Climb]:
    """Return the climbs that have passed the tier, or still may."""
    climbs = [climb for climb in rung.climbs if not rung.is_settled(climb)]
    # Without token counts no climb can pass, but the probes still run: only they can show that input is being cut.
    if any(sample.tokens_estimated for sample in rung.tier.samples()):
        return climbs
    for gate, finding in rung.checks:
        if finding.need and is_stuck(rung.tier, finding.need):
            climbs = [climb for climb in climbs if climb not in gate.stops]
    return climbs


def _needs(rung: Rung) -> list[Need]:
    """Return what the inconclusive gates ask for, as far as it can still help a climb to pass."""
    if not any(check.finding.need for check in rung.checks):
        return []
    open_climbs = _open_climbs(rung)
    needs = []
    for gate, finding in rung.checks:
        can_help = any(climb in gate.stops for climb in open_climbs)
        if finding.need and can_help and not is_stuck(rung.tier, finding.need):
            needs.append(finding.need)
    return needs
