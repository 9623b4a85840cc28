"""Scoring probes, and the model's own score at short context."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ctxcert.v1.record_pb2 import Score
from ctxcert.v1.sample_pb2 import PROBE_KIND_LOOKUP, PROBE_KIND_TWO_STEP, ProbeKind, Sample
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.samples.turns import completed
from ctxcert_aggregator.judge.turn_kinds import PROBE

PROBE_KINDS = (PROBE_KIND_LOOKUP, PROBE_KIND_TWO_STEP)
KIND_NAMES = {PROBE_KIND_LOOKUP: "look-up", PROBE_KIND_TWO_STEP: "two-step"}
DEPTHS = 12  # a document has one fact at each depth
BANDS = 6  # of depth, for scoring

ProbeKinds = Sequence[ProbeKind.ValueType]


class ScoredProbe(NamedTuple):
    kind: ProbeKind.ValueType
    depth: float
    hit: bool
    unfinished: bool  # it ran out of output while the model was thinking, and is neither right nor wrong


@dataclass(frozen=True)
class Probes:
    """Some scored probes, in the order asked."""

    scored: Sequence[ScoredProbe]

    def __len__(self) -> int:
        return len(self.scored)

    @cached_property
    def hits(self) -> int:
        return sum(1 for probe in self.scored if probe.hit)

    @cached_property
    def unfinished(self) -> int:
        return sum(1 for probe in self.scored if probe.unfinished)

    @property
    def lowest_rate(self) -> float:
        """The share of right answers, if every unfinished one is wrong."""
        return self.hits / len(self) if self.scored else 0

    @property
    def highest_rate(self) -> float:
        """The share of right answers, if every unfinished one is right."""
        return (self.hits + self.unfinished) / len(self) if self.scored else 0

    def score(self) -> Score:
        """Return the score of the probes that were finished."""
        return Score(hits=self.hits, count=len(self) - self.unfinished)

    def of_kinds(self, kinds: ProbeKinds) -> "Probes":
        return Probes([probe for probe in self.scored if probe.kind in kinds])

    def by_depth(self, count: int) -> list["Probes"]:
        """Split the probes into so many equal bands, from the first lines of the context to the last."""
        bands: list[list[ScoredProbe]] = [[] for _ in range(count)]
        for probe in self.scored:
            band = min(int(probe.depth * count), count - 1)
            bands[band].append(probe)
        return [Probes(band) for band in bands]


def score_probes(samples: Sequence[Sample]) -> Probes:
    """Score the completed probes among some samples."""
    scored = []
    for sample in samples:
        if sample.kind != PROBE or not completed(sample):
            continue
        probe = sample.probe
        if probe.kind in PROBE_KINDS:
            unfinished = sample.ended_while_thinking
            hit = probe.answered == probe.expected and probe.HasField("answered") and not unfinished
            scored.append(ScoredProbe(probe.kind, probe.depth, hit, unfinished))
    return Probes(scored)


class Baseline:
    """What the model can do at short context, which every tier is held to."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._by_kinds: dict[tuple[ProbeKind.ValueType, ...], Probes] = {}

    def of_kinds(self, kinds: ProbeKinds) -> Probes:
        """Return the probes of these kinds. Every tier asks for the same ones."""
        key = tuple(kinds)
        if key not in self._by_kinds:
            self._by_kinds[key] = self.probes.of_kinds(kinds)
        return self._by_kinds[key]

    @cached_property
    def probes(self) -> Probes:
        return score_probes(self._evidence.short_context)

    @cached_property
    def kinds(self) -> ProbeKinds:
        """The kinds of probe that work. One that fails even at short context says nothing about depth."""
        return self.kinds_reaching(self._evidence.profile.quality.floor)

    def kinds_reaching(self, least: float) -> ProbeKinds:
        """Return the kinds of probe that score at least this much, and more than nothing."""
        kinds = []
        for kind in PROBE_KINDS:
            rate = self.of_kinds([kind]).lowest_rate
            if rate >= least and rate > 0:
                kinds.append(kind)
        return kinds

    @cached_property
    def score(self) -> float:
        """The model's own score. There is one only if some kind of probe works."""
        score = self.of_kinds(self.kinds).score()
        return score.hits / score.count

    @property
    def limit(self) -> float:
        """The score that a tier needs."""
        limits = self._evidence.profile.quality
        return max(limits.floor, limits.keep * self.score)
