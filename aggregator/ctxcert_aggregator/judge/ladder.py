"""The ladder: screen each tier, confirm the highest, and step down if that fails.

It keeps no state. The position is worked out from the evidence each time, so a new budget, a restart and
a resumed job all take the same path.
"""

from dataclasses import dataclass, field, replace
from functools import cache

from ctxcert.v1 import run_pb2
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import Verdict
from ctxcert_aggregator.judge import counting
from ctxcert_aggregator.judge.attempts import interruption, is_stuck
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, NOT_RUN, PASS, Check, Climb, Evidence, Need
from ctxcert_aggregator.judge.gates import capacity, latency, quality, stability, warm_state
from ctxcert_aggregator.judge.turns import score_turns
from ctxcert_aggregator.policy.profiles import checks_quality

CLIMBS = (Climb.COLD, Climb.WARM)
KIND_OF = {Climb.COLD: pb.TURN_KIND_COLD, Climb.WARM: pb.TURN_KIND_WARM}
_SCREENING = {Climb.COLD: counting.SCREEN_COLD, Climb.WARM: counting.SCREEN_WARM}


@dataclass(frozen=True)
class Rung:
    """One tier, as far as the climbs that reached it are concerned."""

    tokens: int
    rules: dict[Climb, counting.Rule]  # by which each of those climbs was counted
    checks: list[Check]

    def verdict(self, climb: Climb) -> Verdict.ValueType:
        if climb not in self.rules:
            return NOT_RUN
        verdicts = {check.verdict for check in self.checks if check.stops & climb}
        return FAIL if FAIL in verdicts else PASS if verdicts == {PASS} else INCONCLUSIVE

    def confirmed(self, climb: Climb) -> bool:
        return self.verdict(climb) == PASS and self.rules[climb] != _SCREENING[climb]


@dataclass
class Ladder:
    rungs: list[Rung] = field(default_factory=list)  # the tiers reached, ascending
    # What to measure next, most urgent first and all at one tier. Empty when the ladder is finished.
    needs: list[Need] = field(default_factory=list)
    tier: int = 0
    stage: run_pb2.Stage.ValueType = run_pb2.STAGE_SCREEN

    def highest(self, climb: Climb, confirmed: bool = False) -> int:
        """A climb reaches a tier only by passing all below it."""
        passed = [rung for rung in self.rungs if rung.verdict(climb) == PASS]
        return max((rung.tokens for rung in passed if rung.confirmed(climb) or not confirmed), default=0)


class _Tier:
    """What a tier's evidence shows. Screening and confirming count the same turns, so each is read only once."""

    def __init__(self, evidence: Evidence, tokens: int, baseline: quality.Baseline, warm: bool) -> None:
        self._tokens, self._profile = tokens, evidence.profile
        gates = (capacity.fit, capacity.decode_bound, capacity.fallback, capacity.clamp, stability.check)
        self._first = [gate(evidence, tokens) for gate in gates]
        self._turns = cache(lambda kind: score_turns(evidence, tokens, kind))
        self._reuse = warm_state.reuse(evidence, tokens) if warm else None
        self._last: list[Check] = []
        if checks_quality(self._profile):
            self._last.append(quality.check(evidence, tokens, baseline))
            self._last += [warm_state.edit(evidence, tokens)] if warm else []

    def assess(self, rules: dict[Climb, counting.Rule]) -> Rung:
        """The checks, in the order in which their evidence is gathered: cheap and decisive first."""
        checks = list(self._first)
        for climb, rule in rules.items():
            checks += latency.repeated_turns(self._profile, KIND_OF[climb], self._turns(KIND_OF[climb]), rule)
        if Climb.WARM in rules:
            conversations = 1 if rules[Climb.WARM] == counting.SCREEN_WARM else counting.CONFIRM_CONVERSATIONS
            checks += [self._reuse, *latency.history(self._profile, self._turns(pb.TURN_KIND_HISTORY), conversations)]
        return Rung(self._tokens, rules, [check for check in (*checks, *self._last) if check])


def climb_ladder(evidence: Evidence) -> Ladder:
    ladder = Ladder()
    can_measure = interruption(evidence) is None
    climbing, baseline, tiers = list(CLIMBS), quality.Baseline(evidence), []
    for tier in evidence.profile.tiers:
        tiers.append(_Tier(evidence, tier, baseline, warm=Climb.WARM in climbing))
        rung = tiers[-1].assess({climb: _SCREENING[climb] for climb in climbing})
        ladder.rungs.append(rung)
        if can_measure and (needs := _needs(evidence, rung)):
            return replace(ladder, needs=needs, tier=tier)
        climbing = [climb for climb in climbing if rung.verdict(climb) == PASS]
        if not climbing:
            break
    return _confirm(evidence, ladder, tiers, can_measure) if evidence.level == LEVEL_FULL else ladder


def _confirm(evidence: Evidence, ladder: Ladder, tiers: list[_Tier], can_measure: bool) -> Ladder:
    """Confirming fails at the same count of misses as screening, so a tier that failed it is already out."""
    unconfirmed = list(CLIMBS)
    for index, screened in reversed(list(enumerate(ladder.rungs))):
        here = [climb for climb in unconfirmed if screened.verdict(climb) == PASS]
        if not here:
            continue
        rules = {climb: _confirming_rule(evidence, screened.tokens, climb) for climb in here}
        rung = tiers[index].assess(screened.rules | rules)
        if can_measure and (needs := _needs(evidence, rung)):
            return replace(ladder, needs=needs, tier=rung.tokens, stage=run_pb2.STAGE_CONFIRM)
        if not can_measure:  # what could not be confirmed stays what it is: screened
            reached = {climb: rule for climb, rule in rules.items() if rung.confirmed(climb)}
            rung = tiers[index].assess(screened.rules | reached)
        ladder.rungs[index] = rung
        unconfirmed = [climb for climb in unconfirmed if not rung.confirmed(climb)]
    return ladder


def _confirming_rule(evidence: Evidence, tier: int, climb: Climb) -> counting.Rule:
    if climb == Climb.COLD:
        return counting.CONFIRM_COLD
    tried_higher = any(
        past.run.stage == run_pb2.STAGE_CONFIRM
        and past.run.tier_tokens > tier
        and any(step.kind == pb.TURN_KIND_WARM for step in past.run.steps)
        for past in evidence.runs
    )
    return counting.CONFIRM_WARM_AGAIN if tried_higher else counting.CONFIRM_WARM


def _needs(evidence: Evidence, rung: Rung) -> list[Need]:
    open_climbs = [climb for climb in rung.rules if rung.verdict(climb) != FAIL]
    needs = []
    for check in rung.checks:
        if not check.need or not any(check.stops & climb for climb in open_climbs):
            continue
        if not is_stuck(evidence, rung.tokens, check.need):
            needs.append(check.need)
        elif not any(turn.tokens_estimated for turn in evidence.at(rung.tokens)):
            # This climb cannot pass here any more, so nothing else is measured for its sake. Without token
            # counts the probes still run, since only they can show that the input is being cut.
            open_climbs = [climb for climb in open_climbs if not check.stops & climb]
    return needs
