"""Probe scores of other series on the same cell: earlier ones of this node, and those of identical nodes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ctxcert.messages import label
from ctxcert.v1.bundle_pb2 import TierScore
from ctxcert.v1.record_pb2 import Borrowed, Record, Score
from ctxcert.v1.sample_pb2 import ProbeKind
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.samples.probes import PROBE_KINDS, ProbeKinds, score_probes
from ctxcert_aggregator.judge.samples.sources import PROBES, source_in

SHORT_CONTEXT = 0  # in place of a tier


class Series(NamedTuple):
    source: Borrowed
    # The hits and the count, by tier and kind. They are plain numbers, since every judging adds up the whole pool.
    scores: dict[tuple[int, ProbeKind.ValueType], tuple[int, int]]

    def rate(self, tokens: int, kinds: ProbeKinds) -> float | None:
        """Return the share of right answers at a tier, or None if the series has no such probes."""
        hits, count = _hits_and_count([self], tokens, kinds)
        return hits / count if count else None


def own_scores(evidence: Evidence) -> list[TierScore]:
    """Return the scores that a series adds to the pool."""
    samples_by_tier = {SHORT_CONTEXT: evidence.short_context}
    for tokens in sorted({sample.tier_tokens for sample in evidence.samples}):
        samples_by_tier[tokens] = evidence.at(tokens)
    scores = []
    for tokens, samples in samples_by_tier.items():
        # Series that were begun with a 0.2.0 agent may all have asked the same documents.
        probes = score_probes([sample for sample in samples if sample.method])
        for kind in PROBE_KINDS:
            score = probes.of_kinds([kind]).score()
            if score.count:
                scores.append(TierScore(tier_tokens=tokens, kind=kind, score=score))
    return scores


def series_in(evidence: Evidence) -> list[Series]:
    """Return the pool, with the probes of the confirmation that a round is held against, each series once."""
    pool = []
    for probes in evidence.pool:
        scores = {}
        for each in probes.scores:
            score = each.score
            scores[each.tier_tokens, each.kind] = (score.hits, score.count)
        pool.append(Series(probes.source, scores))
    if evidence.basis is None:
        return pool
    confirmed = _series_of(evidence.basis.record)
    for series in pool:
        same_start = series.source.measured_from == confirmed.source.measured_from
        if same_start and series.source.node == confirmed.source.node:
            return pool
    return [*pool, confirmed]


def _series_of(record: Record) -> Series:
    series = Series(source_in(PROBES, record), scores={})
    qualities = {SHORT_CONTEXT: record.short_context_quality} | {tier.tokens: tier.quality for tier in record.tiers}
    for tokens, quality in qualities.items():
        for kind in PROBE_KINDS:
            if score := quality.by_kind.get(label(ProbeKind, kind)):
                series.scores[tokens, kind] = (score.hits, score.count)
    return series


def total(pool: Sequence[Series], tokens: int, kinds: ProbeKinds) -> Score:
    """Return the score of these kinds of probe at a tier, over some series."""
    hits, count = _hits_and_count(pool, tokens, kinds)
    return Score(hits=hits, count=count)


def _hits_and_count(pool: Sequence[Series], tokens: int, kinds: ProbeKinds) -> tuple[int, int]:
    all_hits = 0
    all_count = 0
    for kind in kinds:
        key = (tokens, kind)
        for series in pool:
            hits, count = series.scores.get(key, (0, 0))
            all_hits += hits
            all_count += count
    return all_hits, all_count


def added(scores: Iterable[Score]) -> Score:
    hits = 0
    count = 0
    for score in scores:
        hits += score.hits
        count += score.count
    return Score(hits=hits, count=count)
