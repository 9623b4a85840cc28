"""What every gate is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Verdict
from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.counting import Rule, Strictness
from ctxcert_aggregator.judge.evidence import Climb, Evidence
from ctxcert_aggregator.judge.probes import Baseline
from ctxcert_aggregator.judge.scoring import ScoredTurn, score_turns
from ctxcert_aggregator.judge.turn_kinds import TIMED, Kind


@dataclass(frozen=True)
class Tier:
    """One tier's evidence, and how strictly each climb that reached it is judged there."""

    evidence: Evidence
    tokens: int
    baseline: Baseline
    strictness: Mapping[Climb, Strictness]
    # Shared by the copies that differ in strictness, since screening and confirming count the same turns.
    _scored: dict[Kind, list[ScoredTurn]] = field(default_factory=dict, repr=False, compare=False)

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
        if kind not in self._scored:
            self._scored[kind] = score_turns(self.evidence, self.tokens, kind)
        return self._scored[kind]

    def rule(self, kind: Kind) -> Rule:
        """Return the rule by which the turns of a timed kind are counted here."""
        timing = TIMED[kind]
        return timing.rules[self.strictness[timing.climb]]


@dataclass(frozen=True)
class Need:
    """The step that would bring an inconclusive gate closer to a verdict."""

    step: Step
    short_context: bool = False
    documents: int = 1  # on how many it is sure to be needed, counting up from its own


@dataclass(frozen=True)
class Finding:
    """What a gate makes of a tier."""

    verdict: Verdict.ValueType
    sentence: str  # the measured figure and the limit; short of a pass, also what to try
    need: Need | None = None
    cause: str = ""  # a second sentence, when it is known why the evidence is missing
