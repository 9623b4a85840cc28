"""The gate `quality`: probes at a tier, against the model's own score at short context.

A model that scores 0.9 would be stopped wrongly on half of all ladders by 12 probes a tier. So a tier gets
24, and 96 when its score lies near the limit.
"""

from collections.abc import Sequence

from ctxcert.messages import label, measured
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Quality, Score
from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import Probe, Sample
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS, Check, Evidence, Need
from ctxcert_aggregator.judge.turns import completed

KINDS = (pb.PROBE_KIND_LOOKUP, pb.PROBE_KIND_TWO_STEP)
SHORT_PROBES, TIER_PROBES, EXTENDED_PROBES = 48, 24, 96
_UNDER, _OVER = 0.25, 0.10  # around the limit, where 24 probes do not decide
_BANDS = 6
_PER_DOCUMENT = 12  # of each kind
_SHORT_PROMPT_TOKENS = 512

Kinds = Sequence[pb.ProbeKind.ValueType]


def short_context_tokens(profile: Profile) -> int:
    return min(profile.tiers[0], _SHORT_PROMPT_TOKENS + profile.workload.output_tokens)


def check(evidence: Evidence, tier: int) -> Check:
    if unsettled := _short_context_check(evidence):
        return unsettled
    kinds, samples = usable_kinds(evidence), evidence.at(tier, pb.TURN_KIND_PROBE)
    probes, limit = _scored(samples, kinds), _limit(evidence)
    if len(probes) < TIER_PROBES:
        return _more(samples, kinds, len(probes))
    first = _rate(probes[:TIER_PROBES])
    bands = _by_depth(probes)
    blind = next((index for index, band in enumerate(bands) if not band.hits), None)
    hopeless = _rate(probes) < limit - _UNDER
    if len(probes) < EXTENDED_PROBES and not hopeless:
        near = min(first, _rate(probes)) <= limit + _OVER and _rate(probes) < 1
        if near or blind is not None:
            return _more(samples, kinds, len(probes))
    base = _rate(_scored(evidence.short_context, kinds))
    figures = (
        f"{_hits(probes)} of {len(probes)} probes were answered rightly ({_rate(probes):.2f}) against a limit "
        f"of {limit:.2f}; at short context the model scores {base:.2f}"
    )
    if _rate(probes) < limit:
        advice = "try a higher KV precision or a model trained for longer contexts"
        return Check("quality", FAIL, f"{figures}; {advice}.")
    if blind is not None:
        where = f"between {blind / _BANDS:.0%} and {(blind + 1) / _BANDS:.0%} of the context"
        advice = "look for input that is being cut, or a sliding window"
        return Check("quality", FAIL, f"None of {bands[blind].count} facts {where} was found; {advice}.")
    return Check("quality", PASS, f"{figures}.")


def usable_kinds(evidence: Evidence, slack: float = 0) -> Kinds:
    """A kind that the model cannot do at short context says nothing about depth."""
    least = evidence.profile.quality.floor - slack
    rates = {kind: _rate(_scored(evidence.short_context, [kind])) for kind in KINDS}
    return [kind for kind, rate in rates.items() if rate >= least and rate > 0]


def _short_context_check(evidence: Evidence) -> Check | None:
    """None once the model's own score is known and some kind of probe works."""
    samples = evidence.short_context
    have = len(_scored(samples, KINDS))
    if any(len(_scored(samples, [kind])) < SHORT_PROBES // len(KINDS) for kind in KINDS):
        return _more(samples, KINDS, have, short=True)
    # The score that every tier is held to rests on the full number of probes, even if only one kind works.
    usable = usable_kinds(evidence)
    kinds, wanted = (usable, SHORT_PROBES) if usable else (usable_kinds(evidence, _UNDER), EXTENDED_PROBES)
    if kinds and len(_scored(samples, kinds)) < wanted:
        return _more(samples, kinds, have, short=True)
    if usable:
        return None
    best = max((_scored(samples, [kind]) for kind in KINDS), key=_rate)
    sentence = (
        f"No kind of probe works even at short context: the best had {_hits(best)} of {len(best)} right "
        f"against a floor of {evidence.profile.quality.floor:.2f}; check the model's conversion and chat template."
    )
    return Check("quality", FAIL, sentence)


def _more(samples: Sequence[Sample], kinds: Kinds, have: int, short: bool = False) -> Check:
    asked = [sample for sample in samples if sample.kind == pb.TURN_KIND_PROBE]
    step = Step(
        kind=pb.TURN_KIND_PROBE,
        count=_PER_DOCUMENT * len(kinds),
        probe_kinds=kinds,
        document=max((sample.probe.document + 1 for sample in asked), default=0),
        evidence_before=have,
    )
    sentence = f"Too few probes {'at short context ' * short}to judge ({have})."
    if unfinished := _out_of_output(asked):
        sentence += f" {unfinished} ran out of output while thinking; raise output_tokens or turn thinking off."
    return Check("quality", INCONCLUSIVE, sentence, need=Need(step, short))


def report(evidence: Evidence, samples: Sequence[Sample]) -> Quality:
    kinds = usable_kinds(evidence)
    probes = _scored(samples, kinds or KINDS)
    by_kind = {label(pb.ProbeKind, kind): _score(_scored(samples, [kind])) for kind in KINDS}
    return Quality(
        total=_score(probes),
        by_kind={name: score for name, score in by_kind.items() if score.count},
        by_depth=_by_depth(probes) if probes else [],
        limit=_limit(evidence) if kinds else None,
        out_of_output=_out_of_output(samples),
    )


def _limit(evidence: Evidence) -> float:
    limits = evidence.profile.quality
    return max(limits.floor, limits.keep * _rate(_scored(evidence.short_context, usable_kinds(evidence))))


def _scored(samples: Sequence[Sample], kinds: Kinds) -> list[Probe]:
    return [
        sample.probe
        for sample in samples
        if sample.kind == pb.TURN_KIND_PROBE
        and sample.probe.kind in kinds
        and completed(sample)
        and not sample.ended_while_thinking
    ]


def _out_of_output(samples: Sequence[Sample]) -> int:
    return sum(sample.kind == pb.TURN_KIND_PROBE and sample.ended_while_thinking for sample in samples)


def _by_depth(probes: Sequence[Probe]) -> list[Score]:
    return [
        _score([probe for probe in probes if min(int(probe.depth * _BANDS), _BANDS - 1) == band])
        for band in range(_BANDS)
    ]


def _hits(probes: Sequence[Probe]) -> int:
    return sum(measured(probe, "answered") == probe.expected for probe in probes)


def _rate(probes: Sequence[Probe]) -> float:
    return _hits(probes) / len(probes) if probes else 0


def _score(probes: Sequence[Probe]) -> Score:
    return Score(hits=_hits(probes), count=len(probes))
