"""The gate `quality`: probes at a tier, against the model's own score at short context.

A model that scores 0.9 would be stopped wrongly on half of all ladders by 12 probes a tier. So a tier gets
24, and 96 when its score lies near the limit.

A probe that ran out of output while the model was thinking is no lost fact, and no found one either: a
tier passes only if it would with those wrong, and fails only if it would with those right.
"""

from collections.abc import Sequence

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
Probes = Sequence[Sample]


def check(evidence: Evidence, tier: int) -> Check:
    if unsettled := _short_context_check(evidence):
        return unsettled
    kinds, samples = usable_kinds(evidence), evidence.at(tier, pb.TURN_KIND_PROBE)
    probes, limit = _asked(samples, kinds), _limit(evidence)
    if len(probes) < TIER_PROBES:
        return _more(samples, kinds)
    blind = _blind_stretch(probes)
    if len(probes) < EXTENDED_PROBES and _at_least(probes) >= limit - _UNDER:
        near = min(_at_least(probes[:TIER_PROBES]), _at_least(probes)) <= limit + _OVER and _at_least(probes) < 1
        if near or blind:
            return _more(samples, kinds)
    figures = (
        f"{_hits(probes)} of {len(probes)} probes were answered rightly ({_at_least(probes):.2f}) against a limit "
        f"of {limit:.2f}; at short context the model scores {_own_score(evidence):.2f}"
    )
    if _at_most(probes) < limit:
        return Check("quality", FAIL, f"{figures}; try a higher KV precision or a model trained for longer contexts.")
    if blind and not _unfinished(blind):
        depths = sorted(turn.probe.depth for turn in blind)
        where = f"at {depths[0]:.0%}" if depths[0] == depths[-1] else f"from {depths[0]:.0%} to {depths[-1]:.0%}"
        advice = "look for input that is being cut, or a sliding window"
        return Check("quality", FAIL, f"None of {len(blind)} facts {where} of the context was found; {advice}.")
    if blind or _at_least(probes) < limit:
        return Check("quality", INCONCLUSIVE, f"{figures}. {_thinking(probes)}")
    return Check("quality", PASS, f"{figures}.")


def usable_kinds(evidence: Evidence, slack: float = 0) -> Kinds:
    """A kind that the model cannot do at short context says nothing about depth."""
    least = evidence.profile.quality.floor - slack
    rates = {kind: _at_least(_asked(evidence.short_context, [kind])) for kind in KINDS}
    return [kind for kind, rate in rates.items() if rate >= least and rate > 0]


def report(evidence: Evidence, samples: Sequence[Sample]) -> Quality:
    kinds = usable_kinds(evidence)
    probes = _asked(samples, kinds or KINDS)
    by_kind = {label(pb.ProbeKind, kind): _score(_asked(samples, [kind])) for kind in KINDS}
    return Quality(
        total=_score(probes),
        by_kind={name: score for name, score in by_kind.items() if score.count},
        by_depth=map(_score, _bands(probes, _BANDS)) if probes else [],
        limit=_limit(evidence) if kinds else None,
        out_of_output=_unfinished(_asked(samples, KINDS)),
    )


def _short_context_check(evidence: Evidence) -> Check | None:
    """None once the model's own score is known and some kind of probe works."""
    samples = evidence.short_context
    if lacking := [kind for kind in KINDS if len(_asked(samples, [kind])) < SHORT_PROBES // len(KINDS)]:
        return _more(samples, lacking, short=True)
    # The score that every tier is held to rests on the full number of probes, even if only one kind works.
    usable = usable_kinds(evidence)
    kinds, wanted = (usable, SHORT_PROBES) if usable else (usable_kinds(evidence, _UNDER), EXTENDED_PROBES)
    if kinds and len(_asked(samples, kinds)) < wanted:
        return _more(samples, kinds, short=True)
    if usable:
        return None
    floor = evidence.profile.quality.floor
    best = max((_asked(samples, [kind]) for kind in KINDS), key=_at_most)
    figures = f"the best had {_hits(best)} of {len(best)} right against a floor of {floor:.2f}"
    if _unfinished(best) and _at_most(best) >= floor:
        return Check("quality", INCONCLUSIVE, f"Of the kinds of probe at short context, {figures}. {_thinking(best)}")
    advice = "check the model's conversion and chat template"
    return Check("quality", FAIL, f"No kind of probe works even at short context: {figures}; {advice}.")


def _more(samples: Sequence[Sample], kinds: Kinds, short: bool = False) -> Check:
    have = len(_asked(samples, KINDS))
    step = Step(
        kind=pb.TURN_KIND_PROBE,
        count=_DEPTHS * len(kinds),
        probe_kinds=kinds,
        document=max((turn.probe.document + 1 for turn in samples if turn.kind == pb.TURN_KIND_PROBE), default=0),
        evidence_before=have,
    )
    sentence = f"Too few probes {'at short context ' * short}to judge ({have})."
    return Check("quality", INCONCLUSIVE, sentence, need=Need(step, short))


def _blind_stretch(probes: Probes) -> Probes:
    """Probes of a stretch without a hit. A cut takes the first lines, so those are a stretch from the start."""
    single = _bands(probes, _DEPTHS)
    stretches = [*_bands(probes, _BANDS), *(single if len(probes) >= EXTENDED_PROBES else single[:1])]
    return min((stretch for stretch in stretches if stretch and not _hits(stretch)), key=_unfinished, default=[])


def _bands(probes: Probes, count: int) -> list[Probes]:
    return [[t for t in probes if min(int(t.probe.depth * count), count - 1) == band] for band in range(count)]


def _own_score(evidence: Evidence) -> float:
    score = _score(_asked(evidence.short_context, usable_kinds(evidence)))
    return score.hits / score.count


def _limit(evidence: Evidence) -> float:
    return max(evidence.profile.quality.floor, evidence.profile.quality.keep * _own_score(evidence))


def _thinking(probes: Probes) -> str:
    return f"{_unfinished(probes)} ran out of output while thinking; raise output_tokens."


def _asked(samples: Sequence[Sample], kinds: Kinds) -> Probes:
    return [
        turn for turn in samples if turn.kind == pb.TURN_KIND_PROBE and turn.probe.kind in kinds and completed(turn)
    ]


def _hits(probes: Probes) -> int:
    return sum(measured(turn.probe, "answered") == turn.probe.expected for turn in probes)


def _unfinished(probes: Probes) -> int:
    return sum(turn.ended_while_thinking for turn in probes)


def _at_least(probes: Probes) -> float:
    return _hits(probes) / len(probes) if probes else 0


def _at_most(probes: Probes) -> float:
    return (_hits(probes) + _unfinished(probes)) / len(probes) if probes else 0


def _score(probes: Probes) -> Score:
    return Score(hits=_hits(probes), count=len(probes) - _unfinished(probes))
