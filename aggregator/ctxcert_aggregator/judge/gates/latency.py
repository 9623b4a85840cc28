"""The gates `first_output`, `decode` and `turn`. A turn that misses any one budget is a miss for all three.

A figure passes by its count of misses. To be confirmed it also needs a margin under its budget.
"""

import functools
from collections import Counter
from collections.abc import Sequence

from ctxcert.messages import label
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.sample_pb2 import TurnKind
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, NOT_RUN, PASS
from ctxcert_aggregator.judge.figures.margin import Margin, margin_of
from ctxcert_aggregator.judge.figures.outlook import SURELY_LATE, outlook_of
from ctxcert_aggregator.judge.figures.tally import need_more, tally_of
from ctxcert_aggregator.judge.samples.percentiles import percentiles_of
from ctxcert_aggregator.judge.samples.scoring import ScoredTurn, TimeFigure, count_hits, count_misses, limits
from ctxcert_aggregator.judge.tier import FORECAST, TOO_CLOSE, Bound, Finding, Tier
from ctxcert_aggregator.judge.turn_kinds import TIMED, TURN_KINDS, Kind

_NAMES = {
    TimeFigure.FIRST_OUTPUT: "first output",
    TimeFigure.DECODE: "time per token",
    TimeFigure.TURN: "turn time",
}
_ADVICE = {
    TimeFigure.FIRST_OUTPUT: "try a smaller model, a larger prefill batch or a profile that allows more time",
    TimeFigure.DECODE: "try a smaller model or quantization, or a profile that allows more time",
    TimeFigure.TURN: "try fewer output tokens, a smaller model or a profile that allows more time",
}
_LARGE_RISE = 1.25


def check(tier: Tier, kind: Kind, figure: TimeFigure) -> Finding | None:
    """Judge one figure of one kind of turn. Only a figure that was missed fails, and only `turn` asks for the count."""
    if not TURN_KINDS[kind].is_assigned(tier.profile):
        return None
    turns = tier.scored(kind)
    if not turns and (forecast := _forecast(tier, kind, figure)):
        return forecast
    tally = tally_of(tier, kind)
    rule = tier.rule(kind)
    if rule.fails(tally.count, tally.misses):
        return _too_many_late(tier, kind, figure)
    if lacking := rule.lacking(tally.count, tally.misses):
        if figure != TimeFigure.TURN:
            return None
        sentence = f"Too few {_kind_name(kind)} turns to judge ({_counted(turns)})."
        return Finding(INCONCLUSIVE, sentence, need_more(tier, kind, lacking), _commonest_exclusion(turns))

    limit_ms = limits(tier.profile, kind)[figure]
    p95_ms = percentiles_of(turns, figure).p95
    if p95_ms > limit_ms:
        return _too_many_late(tier, kind, figure)
    late = sum(1 for turn in turns if figure in turn.missed)
    sentence = (
        f"p95 {_kind_name(kind)} {_NAMES[figure]} was {format_ms(p95_ms)} against a budget of "
        f"{format_ms(limit_ms)}; {late} of {_counted(turns)} turns missed it."
    )
    if not tier.confirms(TIMED[kind].climb):
        return Finding(PASS, sentence)
    margin = margin_of(tier, kind, figure, tally.count)
    if margin is None:
        return Finding(INCONCLUSIVE, f"Too few {_kind_name(kind)} turns gave a {_NAMES[figure]} for a margin.")
    if margin.bound_ms <= limit_ms:
        return Finding(PASS, sentence, bound=Bound(kind, figure, margin.bound_ms))
    return _without_margin(tier, kind, figure, margin)


@functools.cache
def _kind_name(kind: Kind) -> str:
    return label(TurnKind, kind).replace("_", "-")


def _title(kind: Kind, figure: TimeFigure) -> str:
    return f"{_kind_name(kind).capitalize()} {_NAMES[figure]}"


def _counted(turns: Sequence[ScoredTurn]) -> int:
    return count_hits(turns) + count_misses(turns)


def _forecast(tier: Tier, kind: Kind, figure: TimeFigure) -> Finding | None:
    """Return a finding that spares the turns, if the tiers below show that they would be late."""
    if TIMED[kind].is_conversation:
        return None  # its turns differ in size, and it is cheap once the warm turns have been taken
    limit_ms = limits(tier.profile, kind)[figure]
    outlook = outlook_of(tier, kind, figure)
    if outlook is None or outlook.expected_ms <= SURELY_LATE * limit_ms:
        return None
    sentence = (
        f"{_title(kind, figure)} is forecast at {format_ms(outlook.expected_ms)} against a budget of "
        f"{format_ms(limit_ms)}, from {format_tokens(outlook.lower_tokens)} and "
        f"{format_tokens(outlook.upper_tokens)}; {_ADVICE[figure]}."
    )
    return Finding(NOT_RUN, sentence, code=FORECAST)


def _too_many_late(tier: Tier, kind: Kind, figure: TimeFigure) -> Finding | None:
    turns = tier.scored(kind)
    late = [turn for turn in turns if figure in turn.missed]
    if not late:
        return None
    budget = format_ms(limits(tier.profile, kind)[figure])
    sentence = (
        f"{_title(kind, figure)} was {_slowest(late, figure)} against a budget of {budget} "
        f"in {len(late)} of {_counted(turns)} turns; {_ADVICE[figure]}."
    )
    return Finding(FAIL, sentence)


def _without_margin(tier: Tier, kind: Kind, figure: TimeFigure, margin: Margin) -> Finding:
    """Ask for the turns up to the next look if they could give the margin. Otherwise it is too close to call."""
    limit_ms = limits(tier.profile, kind)[figure]
    p50_ms = percentiles_of(tier.scored(kind), figure).p50
    figures = (
        f"{_title(kind, figure)} was typically {format_ms(p50_ms)} against a budget of "
        f"{format_ms(limit_ms)}, but {_counted(tier.scored(kind))} turns show only that its p95 is under "
        f"{format_ms(margin.bound_ms)}"
    )
    if margin.next_look and margin.best_ms <= limit_ms:
        need = need_more(tier, kind, margin.next_look - tally_of(tier, kind).count)
        return Finding(INCONCLUSIVE, f"{figures}.", need)

    rise = margin.trend.now * margin.trend.ahead
    # A large rise also widens the spread, so it is named even where the spread alone passes the budget.
    if margin.bound_ms / rise > limit_ms and rise < _LARGE_RISE:
        advice = "a budget above that would allow this tier"
    elif margin.trend.ahead == 1:
        advice = (
            f"that allows {rise - 1:.0%} because the latest turns were slower than the earlier ones, so look for "
            "other work on the host, and check the cooling"
        )
    else:
        minutes = margin.trend.horizon_ms / 60_000
        advice = (
            f"that allows {rise - 1:.0%} for turns that kept slowing under load, carried on for {minutes:.0f} more "
            "minutes, so check the cooling"
        )
    return Finding(INCONCLUSIVE, f"{figures}; {advice}.", code=TOO_CLOSE, bound=Bound(kind, figure, margin.bound_ms))


def _commonest_exclusion(turns: Sequence[ScoredTurn]) -> str:
    """Return a sentence on why most of the excluded turns did not count, or nothing if none was excluded."""
    reasons = Counter(turn.excluded_because.words for turn in turns if turn.excluded_because and not turn.missed)
    if not reasons:
        return ""
    [(words, times)] = reasons.most_common(1)
    return f"{times} did not count: {words}."


def _slowest(late: Sequence[ScoredTurn], figure: TimeFigure) -> str:
    worst = max(late, key=lambda turn: turn.figures[figure] or 0)
    took = format_ms(worst.figures[figure] or 0)
    return f"over {took}" if worst.is_lower_bound(figure) else f"up to {took}"
