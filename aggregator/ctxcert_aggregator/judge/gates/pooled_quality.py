"""The gate `quality`, where other series have probed the same cell. Their documents differ, so their probes add up.

A series that scores clearly unlike the others is judged alone. So a broken node cannot hide among sound ones, and one
that was mended is not held to the past.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ctxcert.v1.record_pb2 import Score
from ctxcert_aggregator.judge.evidence import FAIL, PASS
from ctxcert_aggregator.judge.figures.baseline import ask_for_probes, kinds_left_out, measure_baseline
from ctxcert_aggregator.judge.gates import quality
from ctxcert_aggregator.judge.maths.counting import LEAST_ROUNDS, LOOKS
from ctxcert_aggregator.judge.samples import noise, pool
from ctxcert_aggregator.judge.samples.probes import DEPTHS, KIND_NAMES, ProbeKinds, Probes, score_probes
from ctxcert_aggregator.judge.tier import Finding, Tier
from ctxcert_aggregator.judge.turn_kinds import PROBE
from ctxcert_aggregator.policy.profiles import checks_quality

# In standard errors.
_UNLIKE = 3.3
_SUSPECT = 2
_CLEAR_OF_THE_LIMIT = 1.28
# A series that scores this far under the median has a fault of its own, and says nothing about the cell.
_BROKEN_BY = 0.3


@dataclass(frozen=True, kw_only=True)
class _Pooled:
    """Some kinds of probe at a tier, and what they are held to."""

    name: str
    own: Score
    others: Score
    limit: float

    @cached_property
    def score(self) -> Score:
        return pool.added([self.own, self.others])

    @property
    def is_under(self) -> bool:
        return noise.rate(self.score) < self.limit

    @property
    def is_near_limit(self) -> bool:
        rate = noise.rate(self.score)
        return abs(rate - self.limit) < _CLEAR_OF_THE_LIMIT * math.sqrt(rate * (1 - rate) / self.score.count)

    @property
    def is_unlike_others(self) -> bool:
        return abs(noise.lead(self.own, self.others)) > _UNLIKE

    @property
    def is_suspect(self) -> bool:
        """Whether the own score is under the limit, and further under the others' than is usual."""
        return noise.rate(self.own) < self.limit and noise.lead(self.own, self.others) < -_SUSPECT

    def figures(self, series: int) -> str:
        return (
            f"{self.score.hits} of {self.score.count} {self.name} were answered correctly "
            f"({noise.rate(self.score):.2f}) against a limit of {self.limit:.2f}, in {series + 1} measurements of "
            f"this cell; in this one, {self.own.hits} of {self.own.count}"
        )


def check(tier: Tier) -> Finding | None:
    others = series_used(tier)
    if not others:
        return quality.check(tier)
    scores = _scores(tier, others)
    together = scores[0]
    kinds = tier.baseline.kinds
    per_document = DEPTHS * len(kinds)
    near_limit = [score for score in scores if score.is_near_limit]
    is_sure = together.score.count >= LOOKS[-1] * per_document
    if under := [score for score in scores if score.is_under and (is_sure or score not in near_limit)]:
        return Finding(FAIL, f"{under[0].figures(len(others))}; {quality.ADVICE}.")
    if any(score.is_suspect for score in scores):
        if together.own.count >= LOOKS[-1] * per_document:
            return quality.check(tier)
        return ask_for_probes(tier, kinds)
    # A full confirmation still takes a document in each of its rounds.
    if (near_limit and not is_sure) or (tier.certifies and together.own.count < LEAST_ROUNDS * per_document):
        return ask_for_probes(tier, kinds)
    return Finding(PASS, " ".join([f"{together.figures(len(others))}.", *kinds_left_out(tier.baseline)]))


def series_used(tier: Tier) -> list[pool.Series]:
    """Return the other series whose probes are judged with this tier's own. With none, its own decide."""
    evidence = tier.evidence
    if not checks_quality(tier.profile) or not (evidence.pool or evidence.basis) or measure_baseline(tier):
        return []
    return tier.remembered("pooled series", lambda: _like_series(tier))


def _like_series(tier: Tier) -> list[pool.Series]:
    own = _own_probes(tier)
    if len(own) < quality.TIER_PROBES or own.unfinished or quality.blind_stretch(own):
        return []
    everyone = tier.at(pool.SHORT_CONTEXT).remembered("pool", lambda: pool.series_in(tier.evidence))
    others = _without_broken(everyone, tier.tokens, tier.baseline.kinds)
    if not others or any(score.is_unlike_others for score in _scores(tier, others)):
        return []
    return others


def _own_probes(tier: Tier) -> Probes:
    return tier.remembered("probes", lambda: score_probes(tier.samples(PROBE)).of_kinds(tier.baseline.kinds))


def _without_broken(others: Sequence[pool.Series], tokens: int, kinds: ProbeKinds) -> list[pool.Series]:
    """Return the series that have probed this tier, except those that scored far under the rest."""
    rates = [(series, rate) for series in others if (rate := series.rate(tokens, kinds)) is not None]
    if not rates:
        return []
    usual = statistics.median_high(rate for _, rate in rates)
    return [series for series, rate in rates if rate > usual - _BROKEN_BY]


def _scores(tier: Tier, others: Sequence[pool.Series]) -> list[_Pooled]:
    """Return the score of all probes together, and then that of each kind if there are several.

    A tier is always held against the same `others`, so its scores are worked out once.
    """
    return tier.remembered("pooled scores", lambda: _work_out_scores(tier, others))


def _work_out_scores(tier: Tier, others: Sequence[pool.Series]) -> list[_Pooled]:
    kinds = tier.baseline.kinds
    scores = [_score(tier, others, "probes", kinds, floor=tier.profile.quality.floor)]
    if len(kinds) > 1:
        scores += [_score(tier, others, f"{KIND_NAMES[kind]} probes", [kind], floor=0) for kind in kinds]
    return [score for score in scores if score.own.count]


def _score(tier: Tier, others: Sequence[pool.Series], name: str, kinds: ProbeKinds, floor: float) -> _Pooled:
    short_context = pool.added([tier.baseline.of_kinds(kinds).score(), pool.total(others, pool.SHORT_CONTEXT, kinds)])
    return _Pooled(
        name=name,
        own=_own_probes(tier).of_kinds(kinds).score(),
        others=pool.total(others, tier.tokens, kinds),
        limit=max(floor, tier.profile.quality.keep * noise.rate(short_context)),
    )
