"""What every gate is given, and what it gives back."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Verdict
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Step
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import Climb, Evidence
from ctxcert_aggregator.judge.maths.counting import Rule, Strictness
from ctxcert_aggregator.judge.samples.probes import Baseline
from ctxcert_aggregator.judge.samples.scoring import ScoredTurn, TimeFigure, score_turns
from ctxcert_aggregator.judge.turn_kinds import TIMED, Kind

Value = TypeVar("Value")

# Why a finding that is no failure still ends a climb. Records give these codes, so they never change.
TOO_CLOSE = "too_close"
FORECAST = "forecast"
TOO_SMALL = "too_small"  # this one ends only the tier, and the climbs go on above it


@dataclass(frozen=True)
class Tier:
    """One tier's evidence, and how strictly each climb that reached it is judged there."""

    evidence: Evidence
    tokens: int
    baseline: Baseline
    strictness: Mapping[Climb, Strictness]
    certifies: bool = False  # both climbs are being confirmed here, so this may be the certified tier
    # Shared by all tiers of one judging and by their stricter copies, since those all count the same turns.
    _remembered: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def unreached(evidence: Evidence, tokens: int) -> "Tier":
        """Return a tier that no climb has reached, for the gates that count no turns."""
        return Tier(evidence, tokens, Baseline(evidence), strictness={})

    @property
    def cell(self) -> Cell:
        return self.evidence.cell

    @property
    def profile(self) -> Profile:
        return self.evidence.profile

    def samples(self, *kinds: Kind) -> list[Sample]:
        """Return the tier's samples of the given kinds, or all of them when no kind is given."""
        return self.evidence.at(self.tokens, *kinds)

    def scored(self, kind: Kind) -> list[ScoredTurn]:
        """Return the tier's turns of a timed kind, scored."""
        return self.remembered(kind, lambda: score_turns(self.evidence, self.tokens, kind))

    def remembered(self, name: Hashable, work_out: Callable[[], Value]) -> Value:
        """Return something that depends on the tier's evidence alone, and work it out only once."""
        key = (self.tokens, name)
        if key not in self._remembered:
            self._remembered[key] = work_out()
        return cast(Value, self._remembered[key])

    def remembered_for_all(self, name: Hashable, work_out: Callable[[], Value]) -> Value:
        """Return something that is the same for every tier of the evidence, and work it out only once."""
        key = (None, name)
        if key not in self._remembered:
            self._remembered[key] = work_out()
        return cast(Value, self._remembered[key])

    def at(self, tokens: int) -> "Tier":
        """Return another tier of the same evidence, to look at its turns."""
        return replace(self, tokens=tokens, strictness={}, certifies=False)

    def confirms(self, climb: Climb) -> bool:
        """Return whether a climb is being confirmed here, and not only screened."""
        return self.strictness.get(climb, Strictness.SCREEN) != Strictness.SCREEN

    def was_confirming(self, kind: Kind) -> bool:
        """Return whether a run of the confirming stage was to take this kind of turn here."""
        return kind in self.remembered("confirming kinds", self._confirming_kinds)

    def _confirming_kinds(self) -> set[Kind]:
        kinds = set()
        for past in self.evidence.runs:
            run = past.run
            if run.stage == STAGE_CONFIRM and run.tier_tokens == self.tokens and not run.short_context:
                kinds |= {step.kind for step in run.steps}
        return kinds

    def rule(self, kind: Kind) -> Rule:
        """Return the rule by which the turns of a timed kind are counted here."""
        timing = TIMED[kind]
        rule = timing.rules[self.strictness[timing.climb]]
        confirming = timing.rules[Strictness.CONFIRM]
        if self.confirms(timing.climb) or confirming.forgives:
            return rule
        # Screening makes up for such a miss only to get past the tier, since confirming would fail it.
        is_stepping_stone = self.tokens < self.profile.tiers[-1] and not self.was_confirming(kind)
        return rule if is_stepping_stone else replace(confirming, clean=rule.clean)


@dataclass(frozen=True)
class Need:
    """The step that would bring an inconclusive gate closer to a verdict."""

    step: Step
    short_context: bool = False
    documents: int = 1  # on how many documents it is sure to be needed


class Bound(NamedTuple):
    """How high the true p95 of one figure may be."""

    kind: Kind
    figure: TimeFigure
    p95_ms: float


@dataclass(frozen=True)
class Finding:
    """What a gate makes of a tier."""

    verdict: Verdict.ValueType
    sentence: str  # the measured figure and the limit; short of a pass, also what to try
    need: Need | None = None
    cause: str = ""  # a second sentence, when it is known why the evidence is missing
    code: str = ""  # one of the codes above: nothing more is measured here for the climbs that the gate stops
    bound: Bound | None = None  # for a figure that was held to its margin
    problem: str = ""  # for a failure that the plain words in the gate's row do not describe
