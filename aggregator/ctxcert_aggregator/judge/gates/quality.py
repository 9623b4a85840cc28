"""The gate `quality`: probes at a tier, against the model's own score at short context.

A model that scores 0.9 would be stopped wrongly on half of all ladders by 12 probes a tier. So a tier gets
24, and 96 when its score lies near the limit.

A probe that ran out of output while the model was thinking is no lost fact, and no found one either: a
tier passes only if it would with those wrong, and fails only if it would with those right.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ctxcert.messages import label, measured
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.record_pb2 import Quality, Score
from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS, Check, Evidence, Need
from ctxcert_aggregator.judge.turns import completed

KINDS = (pb.PROBE_KIND_LOOKUP, pb.PROBE_KIND_TWO_STEP)
SHORT_PROBES, TIER_PROBES, EXTENDED_PROBES = 48, 24, 96
_UNDER, _OVER = 0.25, 0.10  # around the limit, where 24 probes do not decide
_DEPTHS, _BANDS = 12, 6  # a document has one fact at each depth

Kinds = Sequence[pb.ProbeKind.ValueType]


class _Probe(NamedTuple):
    kind: pb.ProbeKind.ValueType
    depth: float
    hit: bool
    unfinished: bool


Probes = Sequence[_Probe]


class Baseline:
    """What the model can do at short context, which every tier is held to."""

    def __init__(self, evidence: Evidence) -> None:
        self._limits = evidence.profile.quality
        self._samples = evidence.short_context
        self._probes = _read(self._samples)
        self.kinds = self._kinds_over(self._limits.floor)

    def _kinds_over(self, least: float) -> Kinds:
        """A kind that the model cannot do at short context says nothing about depth."""
        rates = {kind: _at_least(_of(self._probes, [kind])) for kind in KINDS}
        return [kind for kind, rate in rates.items() if rate >= least and rate > 0]

    @cached_property
    def score(self) -> float:
        score = _score(_of(self._probes, self.kinds))
        return score.hits / score.count

    @property
    def limit(self) -> float:
        return max(self._limits.floor, self._limits.keep * self.score)

    @cached_property
    def unsettled(self) -> Check | None:
        """None once the model's own score is known and some kind of probe works."""
        probes, floor = self._probes, self._limits.floor
        if lacking := [kind for kind in KINDS if len(_of(probes, [kind])) < SHORT_PROBES // len(KINDS)]:
            fewest = min(len(_of(probes, [kind])) for kind in lacking)
            return _more(self._samples, lacking, (SHORT_PROBES // len(KINDS) - fewest) * len(lacking), short=True)
        # The score that every tier is held to rests on the full number of probes, even if only one kind works.
        if self.kinds:
            short_of = SHORT_PROBES - len(_of(probes, self.kinds))
            return _more(self._samples, self.kinds, short_of, short=True) if short_of > 0 else None
        if (near := self._kinds_over(floor - _UNDER)) and len(_of(probes, near)) < EXTENDED_PROBES:
            return _more(self._samples, near, short=True)
        best = max((_of(probes, [kind]) for kind in KINDS), key=_at_most)
        figures = f"the best had {_hits(best)} of {len(best)} right against a floor of {floor:.2f}"
        if _unfinished(best) and _at_most(best) >= floor:
            sentence = f"Of the kinds of probe at short context, {figures}. {_thinking(best)}"
            return Check("quality", INCONCLUSIVE, sentence)
        advice = "check the model's conversion and chat template"
        return Check("quality", FAIL, f"No kind of probe works even at short context: {figures}; {advice}.")


def check(evidence: Evidence, tier: int, baseline: Baseline) -> Check:
    if baseline.unsettled:
        return baseline.unsettled
    kinds, samples = baseline.kinds, evidence.at(tier, pb.TURN_KIND_PROBE)
    probes, limit = _of(_read(samples), kinds), baseline.limit
    if len(probes) < TIER_PROBES:
        return _more(samples, kinds, TIER_PROBES - len(probes))
    blind = _blind_stretch(probes)
    if len(probes) < EXTENDED_PROBES and _at_least(probes) >= limit - _UNDER:
        near = min(_at_least(probes[:TIER_PROBES]), _at_least(probes)) <= limit + _OVER and _at_least(probes) < 1
        if near or blind:
            return _more(samples, kinds)
    figures = (
        f"{_hits(probes)} of {len(probes)} probes were answered rightly ({_at_least(probes):.2f}) against a limit "
        f"of {limit:.2f}; at short context the model scores {baseline.score:.2f}"
    )
    if _at_most(probes) < limit:
        return Check("quality", FAIL, f"{figures}; try a higher KV precision or a model trained for longer contexts.")
    if blind and not _unfinished(blind):
        depths = sorted(probe.depth for probe in blind)
        where = f"at {depths[0]:.0%}" if depths[0] == depths[-1] else f"from {depths[0]:.0%} to {depths[-1]:.0%}"
        advice = "look for input that is being cut, or a sliding window"
        return Check("quality", FAIL, f"None of {len(blind)} facts {where} of the context was found; {advice}.")
    if blind or _at_least(probes) < limit:
        return Check("quality", INCONCLUSIVE, f"{figures}. {_thinking(probes)}")
    return Check("quality", PASS, f"{figures}.")


def report(evidence: Evidence, samples: Sequence[Sample]) -> Quality:
    baseline, asked = Baseline(evidence), _read(samples)
    probes = _of(asked, baseline.kinds or KINDS)
    by_kind = {label(pb.ProbeKind, kind): _score(_of(asked, [kind])) for kind in KINDS}
    return Quality(
        total=_score(probes),
        by_kind={name: score for name, score in by_kind.items() if score.count},
        by_depth=map(_score, _bands(probes, _BANDS)) if probes else [],
        limit=baseline.limit if baseline.kinds else None,
        out_of_output=_unfinished(asked),
    )


def _more(samples: Sequence[Sample], kinds: Kinds, at_least: int = 1, short: bool = False) -> Check:
    have = len(_read(samples))
    step = Step(
        kind=pb.TURN_KIND_PROBE,
        count=_DEPTHS * len(kinds),
        probe_kinds=kinds,
        document=max((turn.probe.document + 1 for turn in samples if turn.kind == pb.TURN_KIND_PROBE), default=0),
        evidence_before=have,
    )
    sentence = f"Too few probes {'at short context ' * short}to judge ({have})."
    return Check("quality", INCONCLUSIVE, sentence, need=Need(step, short, math.ceil(at_least / step.count)))


def _blind_stretch(probes: Probes) -> Probes:
    """Probes of a stretch without a hit. A cut takes the first lines, so those are a stretch from the start."""
    single = _bands(probes, _DEPTHS)
    stretches = [*_bands(probes, _BANDS), *(single if len(probes) >= EXTENDED_PROBES else single[:1])]
    return min((stretch for stretch in stretches if stretch and not _hits(stretch)), key=_unfinished, default=[])


def _bands(probes: Probes, count: int) -> list[Probes]:
    bands: list[list[_Probe]] = [[] for _ in range(count)]
    for probe in probes:
        bands[min(int(probe.depth * count), count - 1)].append(probe)
    return list(bands)


def _thinking(probes: Probes) -> str:
    return f"{_unfinished(probes)} ran out of output while thinking; raise output_tokens."


def _read(samples: Sequence[Sample]) -> Probes:
    asked = ((turn, turn.probe) for turn in samples if turn.kind == pb.TURN_KIND_PROBE and completed(turn))
    return [
        _Probe(probe.kind, probe.depth, measured(probe, "answered") == probe.expected, turn.ended_while_thinking)
        for turn, probe in asked
        if probe.kind in KINDS
    ]


def _of(probes: Probes, kinds: Kinds) -> Probes:
    return [probe for probe in probes if probe.kind in kinds]


def _hits(probes: Probes) -> int:
    return sum(probe.hit for probe in probes)


def _unfinished(probes: Probes) -> int:
    return sum(probe.unfinished for probe in probes)


def _at_least(probes: Probes) -> float:
    return _hits(probes) / len(probes) if probes else 0


def _at_most(probes: Probes) -> float:
    return (_hits(probes) + _unfinished(probes)) / len(probes) if probes else 0


def _score(probes: Probes) -> Score:
    return Score(hits=_hits(probes), count=len(probes) - _unfinished(probes))
