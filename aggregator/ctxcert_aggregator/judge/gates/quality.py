"""The gate `quality`: probes at a tier, against the model's own score at short context.

All probes together are held to the limit, and each kind also to its own short-context score, so that an easy kind
cannot hide the loss of a hard one. A score near its limit gets more probes, on new documents.

A probe that ran out of output while the model was thinking is no lost fact, and no found one either: a
tier passes only if it would with those wrong, and fails only if it would with those right.
"""

import math
from dataclasses import dataclass

from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.figures.baseline import ask_for_probes, kinds_left_out, measure_baseline, ran_out
from ctxcert_aggregator.judge.maths.counting import LEAST_ROUNDS, LOOKS
from ctxcert_aggregator.judge.samples.probes import BANDS, DEPTHS, KIND_NAMES, Probes, score_probes
from ctxcert_aggregator.judge.tier import Finding, Tier
from ctxcert_aggregator.judge.turn_kinds import PROBE
from ctxcert_aggregator.policy.profiles import checks_quality

TIER_PROBES = 24
EXTENDED_PROBES = 96
# At level quick. With fewer, one kind's half of them is too often under its limit by chance.
_MOST_QUICK_PROBES = 192
# In standard errors from the limit. Documents differ, so the first few have to be further under it.
_CLEARLY_OVER = 1.28
_CLEARLY_UNDER = 2
_CLEARLY_UNDER_AT_FIRST = 3
ADVICE = "try a higher KV precision or a model trained for longer contexts"


@dataclass(frozen=True, kw_only=True)
class _Score:
    """Some of a tier's probes, and what they are held to."""

    name: str
    probes: Probes
    own: Probes  # the same kinds at short context
    limit: float
    limit_error: float  # the limit rests on probes too

    def is_clearly_over(self) -> bool:
        rate = self.probes.lowest_rate
        return rate - _CLEARLY_OVER * _error(rate, len(self.probes)) >= self.limit

    def is_clearly_under(self, errors: float) -> bool:
        error = math.hypot(_error(self.limit, len(self.probes)), self.limit_error)
        return self.probes.lowest_rate < self.limit - errors * error

    def figures(self) -> str:
        return (
            f"{self.probes.hits} of {len(self.probes)} {self.name} were answered correctly "
            f"({self.probes.lowest_rate:.2f}) against a limit of {self.limit:.2f}; "
            f"at short context the model scores {self.own.lowest_rate:.2f}"
        )


def check(tier: Tier) -> Finding | None:
    if not checks_quality(tier.profile):
        return None
    return measure_baseline(tier) or _check_tier(tier)


def _check_tier(tier: Tier) -> Finding:
    kinds = tier.baseline.kinds
    probes = tier.remembered("probes", lambda: score_probes(tier.samples(PROBE)).of_kinds(kinds))
    if len(probes) < TIER_PROBES:
        return ask_for_probes(tier, kinds, at_least=TIER_PROBES - len(probes))
    scores = _scores(tier, probes)
    errors = _CLEARLY_UNDER if len(probes) >= EXTENDED_PROBES else _CLEARLY_UNDER_AT_FIRST
    if under := [score for score in scores if score.is_clearly_under(errors)]:
        return _short_of(under)

    if blind := blind_stretch(probes):
        if len(probes) < EXTENDED_PROBES:
            return ask_for_probes(tier, kinds)
        return _blind_finding(blind, scores[0])
    if _is_undecided(tier, scores):
        return _ask_for_more(tier, len(probes))
    if under := [score for score in scores if score.probes.lowest_rate < score.limit]:
        return _short_of(under)
    return Finding(PASS, f"{scores[0].figures()}.{_left_out(tier)}")


def _scores(tier: Tier, probes: Probes) -> list[_Score]:
    """Return the score of all probes together, and then that of each kind if there are several."""
    baseline = tier.baseline
    keep = tier.profile.quality.keep
    own = baseline.of_kinds(baseline.kinds)
    error = keep * _error(own.lowest_rate, len(own))
    scores = [_Score(name="probes", probes=probes, own=own, limit=baseline.limit, limit_error=error)]
    if len(baseline.kinds) == 1:
        return scores
    for kind in baseline.kinds:
        own = baseline.of_kinds([kind])
        score = _Score(
            name=f"{KIND_NAMES[kind]} probes",
            probes=probes.of_kinds([kind]),
            own=own,
            limit=keep * own.lowest_rate,
            limit_error=keep * _error(own.lowest_rate, len(own)),
        )
        scores.append(score)
    return scores


def _error(rate: float, count: int) -> float:
    """Return the standard error of a share."""
    return math.sqrt(rate * (1 - rate) / max(1, count))


def _is_undecided(tier: Tier, scores: list[_Score]) -> bool:
    """Return whether more probes are needed, or could still change the verdict."""
    together = scores[0]
    per_document = DEPTHS * len(tier.baseline.kinds)
    count = len(together.probes)
    most = LOOKS[-1] * per_document if tier.evidence.level == LEVEL_FULL else _MOST_QUICK_PROBES
    if count >= most:
        return False
    if tier.certifies:
        return count < LEAST_ROUNDS * per_document or not all(score.is_clearly_over() for score in scores)
    if any(score.probes.lowest_rate < score.limit for score in scores):
        return True
    return count < EXTENDED_PROBES and not together.is_clearly_over()


def _ask_for_more(tier: Tier, count: int) -> Finding:
    """Ask for another document. Short probes are cheap, so the limit is first made as sure as the score."""
    kinds = tier.baseline.kinds
    lacking = count - len(tier.baseline.of_kinds(kinds))
    if lacking >= TIER_PROBES:
        return ask_for_probes(tier, kinds, at_least=lacking, short_context=True)
    return ask_for_probes(tier, kinds)


def _short_of(scores: list[_Score]) -> Finding:
    """Fail for a score that is under its limit, unless the probes that ran out of output could have lifted it."""
    for score in scores:
        if score.probes.highest_rate < score.limit:
            return Finding(FAIL, f"{score.figures()}; {ADVICE}.")
    return Finding(INCONCLUSIVE, f"{scores[0].figures()}.", cause=ran_out(scores[0].probes))


def _left_out(tier: Tier) -> str:
    """Return a sentence on each kind of probe that the model cannot do even at short context."""
    return "".join(f" {sentence}" for sentence in kinds_left_out(tier.baseline))


def _blind_finding(blind: Probes, together: _Score) -> Finding:
    if blind.unfinished:
        return Finding(INCONCLUSIVE, f"{together.figures()}.", cause=ran_out(together.probes))
    advice = "look for input that is being cut, or a sliding window"
    return Finding(FAIL, f"None of {len(blind)} facts {_place(blind)} of the context was found; {advice}.")


def blind_stretch(probes: Probes) -> Probes | None:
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
