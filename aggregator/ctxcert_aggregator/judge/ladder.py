"""The ladder: screen each tier, confirm the highest, and step down if that fails.

It keeps no state. The position is worked out from the evidence each time, so a new budget, a restart and
a resumed job all take the same path.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Verdict
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, STAGE_SCREEN, Stage
from ctxcert_aggregator.judge.attempts import interruption, is_stuck
from ctxcert_aggregator.judge.counting import Strictness
from ctxcert_aggregator.judge.evidence import CLIMBS, FAIL, INCONCLUSIVE, NOT_RUN, PASS, Climb, Evidence
from ctxcert_aggregator.judge.gates.table import GATES, Gate
from ctxcert_aggregator.judge.probes import Baseline
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import CONFIRMED_BY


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

    def verdict(self, climb: Climb) -> Verdict.ValueType:
        """Return a climb's verdict here. It passes only if every gate that can stop it has passed."""
        if climb not in self.tier.strictness:
            return NOT_RUN
        verdicts = {check.finding.verdict for check in self.checks if climb in check.gate.stops}
        if FAIL in verdicts:
            return FAIL
        if verdicts == {PASS}:
            return PASS
        return INCONCLUSIVE

    def confirmed(self, climb: Climb) -> bool:
        return self.verdict(climb) == PASS and self.tier.strictness[climb] != Strictness.SCREEN


@dataclass
class Ladder:
    rungs: list[Rung] = field(default_factory=list)  # the tiers reached, ascending
    # What to measure next, most urgent first. Empty when the ladder is finished.
    needs: list[Need] = field(default_factory=list)
    tier: int = 0  # at which all of the needs are
    stage: Stage.ValueType = STAGE_SCREEN

    def highest(self, climb: Climb, confirmed: bool = False) -> int:
        """Return the highest tier that a climb passed, or 0. A climb reaches a tier only by passing all below it."""
        passed = [rung for rung in self.rungs if rung.verdict(climb) == PASS]
        if confirmed:
            passed = [rung for rung in passed if rung.confirmed(climb)]
        return max((rung.tokens for rung in passed), default=0)


def climb_ladder(evidence: Evidence) -> Ladder:
    """Judge the tiers as far as the evidence goes, and say what to measure next."""
    can_measure = interruption(evidence) is None
    ladder = _screen(evidence, can_measure)
    if ladder.needs or evidence.level != LEVEL_FULL:
        return ladder
    return _confirm(evidence, ladder.rungs, can_measure)


def _screen(evidence: Evidence, can_measure: bool) -> Ladder:
    """Go up the tiers until one needs measuring or both climbs have stopped."""
    baseline = Baseline(evidence)
    climbing = list(CLIMBS)
    rungs = []
    for tokens in evidence.profile.tiers:
        rung = _apply_gates(Tier(evidence, tokens, baseline, dict.fromkeys(climbing, Strictness.SCREEN)))
        rungs.append(rung)
        if can_measure and (needs := _needs(rung)):
            return Ladder(rungs, needs, tier=tokens, stage=STAGE_SCREEN)
        climbing = [climb for climb in climbing if rung.verdict(climb) == PASS]
        if not climbing:
            break
    return Ladder(rungs)


def _confirm(evidence: Evidence, screened_rungs: list[Rung], can_measure: bool) -> Ladder:
    """Come down from the highest tier until each climb has one confirmed.

    Confirming fails at the same count of misses as screening, so a tier that failed it has already been screened out.
    """
    rungs = list(screened_rungs)
    unconfirmed = list(CLIMBS)
    for index, screened in reversed(list(enumerate(screened_rungs))):
        candidates = [climb for climb in unconfirmed if screened.verdict(climb) == PASS]
        if not candidates:
            continue
        stricter = {climb: _confirming_strictness(evidence, screened.tokens, climb) for climb in candidates}
        rung = _judge_again(screened, stricter)
        if not can_measure:
            # A climb that can no longer be confirmed stays what it is: screened.
            reached = {climb: stricter[climb] for climb in candidates if rung.confirmed(climb)}
            rung = _judge_again(screened, reached)
        elif needs := _needs(rung):
            return Ladder(rungs, needs, tier=rung.tokens, stage=STAGE_CONFIRM)
        rungs[index] = rung
        unconfirmed = [climb for climb in unconfirmed if not rung.confirmed(climb)]
    return Ladder(rungs)


def _apply_gates(tier: Tier) -> Rung:
    """Apply every gate that can stop one of the climbs that reached the tier."""
    checks = []
    for gate in GATES:
        if not any(climb in gate.stops for climb in tier.strictness):
            continue
        if finding := gate.check(tier):
            checks.append(Check(gate, finding))
    return Rung(tier, checks)


def _judge_again(rung: Rung, stricter: Mapping[Climb, Strictness]) -> Rung:
    return _apply_gates(replace(rung.tier, strictness={**rung.tier.strictness, **stricter}))


def _confirming_strictness(evidence: Evidence, tier: int, climb: Climb) -> Strictness:
    """Return how strictly to confirm a climb: more so if it has already been tried at a higher tier."""
    for past in evidence.runs:
        was_higher_try = past.run.stage == STAGE_CONFIRM and past.run.tier_tokens > tier
        if was_higher_try and any(step.kind == CONFIRMED_BY[climb] for step in past.run.steps):
            return Strictness.CONFIRM_AGAIN
    return Strictness.CONFIRM


def _needs(rung: Rung) -> list[Need]:
    """Return what the inconclusive gates ask for, as far as it can still help a climb to pass."""
    open_climbs = [climb for climb in rung.climbs if rung.verdict(climb) != FAIL]
    needs = []
    for gate, finding in rung.checks:
        if not finding.need or not any(climb in gate.stops for climb in open_climbs):
            continue
        if not is_stuck(rung.tier, finding.need):
            needs.append(finding.need)
        elif not any(sample.tokens_estimated for sample in rung.tier.samples()):
            # This climb cannot pass here any more, so nothing else is measured for its sake. Without token
            # counts the probes still run, since only they can show that the input is being cut.
            open_climbs = [climb for climb in open_climbs if climb not in gate.stops]
    return needs
