"""The gate `quality`: probes at a tier, against the model's own score at short context.

A model that scores 0.9 would be stopped wrongly on half of all ladders by 12 probes a tier. So a tier gets
24, and 96 when its score lies near the limit.

A probe that ran out of output while the model was thinking is no lost fact, and no found one either: a
tier passes only if it would with those wrong, and fails only if it would with those right.
"""

import math
from collections.abc import Sequence

from ctxcert.v1.run_pb2 import Step
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.probes import BANDS, DEPTHS, PROBE_KINDS, ProbeKinds, Probes, score_probes
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import PROBE
from ctxcert_aggregator.policy.profiles import checks_quality

SHORT_PROBES = 48
TIER_PROBES = 24
EXTENDED_PROBES = 96
# Between these distances from the limit, 24 probes do not decide.
_NEAR_UNDER = 0.25
_NEAR_OVER = 0.10


def check(tier: Tier) -> Finding | None:
    if not checks_quality(tier.profile):
        return None
    return _check_short_context(tier) or _check_tier(tier)


def _check_short_context(tier: Tier) -> Finding | None:
    """Return nothing once the model's own score is known and some kind of probe works."""
    baseline = tier.baseline
    samples = tier.evidence.short_context
    each_needs = SHORT_PROBES // len(PROBE_KINDS)
    asked = {kind: len(baseline.probes.of_kinds([kind])) for kind in PROBE_KINDS}
    if too_few := [kind for kind in PROBE_KINDS if asked[kind] < each_needs]:
        lacking = (each_needs - min(asked.values())) * len(too_few)
        return _ask_for_more(samples, too_few, lacking, short_context=True)

    if baseline.kinds:
        # The score that every tier is held to rests on the full number of probes, even if only one kind works.
        lacking = SHORT_PROBES - len(baseline.probes.of_kinds(baseline.kinds))
        if lacking > 0:
            return _ask_for_more(samples, baseline.kinds, lacking, short_context=True)
        return None

    floor = tier.profile.quality.floor
    nearly_working = baseline.kinds_reaching(floor - _NEAR_UNDER)
    if nearly_working and len(baseline.probes.of_kinds(nearly_working)) < EXTENDED_PROBES:
        return _ask_for_more(samples, nearly_working, short_context=True)
    return _no_kind_works(baseline.probes, floor)


def _no_kind_works(probes: Probes, floor: float) -> Finding:
    by_kind = [probes.of_kinds([kind]) for kind in PROBE_KINDS]
    best = max(by_kind, key=lambda of_one_kind: of_one_kind.highest_rate)
    figures = f"the best had {best.hits} of {len(best)} right against a floor of {floor:.2f}"
    if best.unfinished and best.highest_rate >= floor:
        return Finding(INCONCLUSIVE, f"Of the kinds of probe at short context, {figures}.", cause=_ran_out(best))
    advice = "check the model's conversion and chat template"
    return Finding(FAIL, f"No kind of probe works even at short context: {figures}; {advice}.")


def _check_tier(tier: Tier) -> Finding:
    baseline = tier.baseline
    samples = tier.samples(PROBE)
    probes = score_probes(samples).of_kinds(baseline.kinds)
    if len(probes) < TIER_PROBES:
        return _ask_for_more(samples, baseline.kinds, TIER_PROBES - len(probes))
    blind = _blind_stretch(probes)
    if _is_undecided(probes, baseline.limit, has_blind_stretch=blind is not None):
        return _ask_for_more(samples, baseline.kinds)

    figures = (
        f"{probes.hits} of {len(probes)} probes were answered rightly ({probes.lowest_rate:.2f}) against a limit "
        f"of {baseline.limit:.2f}; at short context the model scores {baseline.score:.2f}"
    )
    if probes.highest_rate < baseline.limit:
        return Finding(FAIL, f"{figures}; try a higher KV precision or a model trained for longer contexts.")
    if blind and not blind.unfinished:
        advice = "look for input that is being cut, or a sliding window"
        return Finding(FAIL, f"None of {len(blind)} facts {_place(blind)} of the context was found; {advice}.")
    if blind or probes.lowest_rate < baseline.limit:
        return Finding(INCONCLUSIVE, f"{figures}.", cause=_ran_out(probes))
    return Finding(PASS, f"{figures}.")


def _is_undecided(probes: Probes, limit: float, has_blind_stretch: bool) -> bool:
    """Return whether more probes could still change the verdict."""
    rate = probes.lowest_rate
    if len(probes) >= EXTENDED_PROBES or rate < limit - _NEAR_UNDER:
        return False
    if has_blind_stretch:
        return True
    # Once the first probes have come near the limit, later luck does not end the test early.
    lowest = min(rate, probes.first(TIER_PROBES).lowest_rate)
    return rate < 1 and lowest <= limit + _NEAR_OVER


def _blind_stretch(probes: Probes) -> Probes | None:
    """Return the probes of a stretch of the context in which no fact was found, if there is one.

    A cut takes the first lines, so the first depth always counts as a stretch. The other single depths count once
    they have enough probes.
    """
    depths = probes.by_depth(DEPTHS)
    if len(probes) < EXTENDED_PROBES:
        depths = depths[:1]
    blind = [stretch for stretch in probes.by_depth(BANDS) + depths if stretch and not stretch.hits]
    return min(blind, key=lambda stretch: stretch.unfinished, default=None)


def _place(probes: Probes) -> str:
    first = min(probe.depth for probe in probes.scored)
    last = max(probe.depth for probe in probes.scored)
    if first == last:
        return f"at {first:.0%}"
    return f"from {first:.0%} to {last:.0%}"


def _ran_out(probes: Probes) -> str:
    return f"{probes.unfinished} ran out of output while thinking; raise output_tokens."


def _ask_for_more(
    samples: Sequence[Sample], kinds: ProbeKinds, at_least: int = 1, short_context: bool = False
) -> Finding:
    """Ask for probes of these kinds on new documents, as many as it takes to get `at_least` of them."""
    scored = len(score_probes(samples))
    documents_used = [sample.probe.document for sample in samples if sample.kind == PROBE]
    step = Step(
        kind=PROBE,
        count=DEPTHS * len(kinds),
        probe_kinds=kinds,
        document=max(documents_used, default=-1) + 1,
        evidence_before=scored,
    )
    need = Need(step, short_context=short_context, documents=math.ceil(at_least / step.count))
    what = "probes at short context" if short_context else "probes"
    return Finding(INCONCLUSIVE, f"Too few {what} to judge ({scored}).", need)
