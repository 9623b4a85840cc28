"""The gate of `compare`: whether any record regressed from the baseline, and the sentences that say so."""

from ctxcert_aggregator.report.comparison import Comparison
from ctxcert_aggregator.report.comparison_tables import change_text
from ctxcert_aggregator.report.pair import Pair
from ctxcert_aggregator.report.readings import CONTEXT, REACHED, TIME, Key

_MOST_NAMED = 3


def passes(pair: Pair, tolerance: float) -> bool:
    return not pair.doubts(tolerance) and not pair.regressions(tolerance)


def all_pass(comparison: Comparison, tolerance: float) -> bool:
    return all(passes(pair, tolerance) for pair in comparison.pairs)


def sentence(pair: Pair, tolerance: float) -> str:
    """Return the gate's result for one record, with its causes or its limits."""
    limit = f"tolerance {100 * tolerance:g}%"
    if regressed := pair.regressions(tolerance):
        return f"Regression in {pair.name} ({limit}): {_named(pair, regressed)}."
    if doubts := pair.doubts(tolerance):
        return f"Cannot tell whether {pair.name} regressed: {'; '.join(doubts)}."
    sentences = [f"No regression in {pair.name} ({limit})."]
    if pair.caveats:
        sentences.append("Its context was not compared.")
    elif pair.b.claim < pair.a.claim:
        sentences.append("The context that it lost was too close to the budget.")
    if unsettled := pair.unsettled(tolerance):
        sentences.append(f"Over the tolerance, but perhaps only noise: {_named(pair, unsettled)}.")
    return " ".join(sentences)


def _named(pair: Pair, keys: list[Key]) -> str:
    """Name the figures that matter most: the context reached, all that is no time, and then the largest rises."""

    def rank(key: Key) -> tuple[bool, bool, bool, float]:
        return key.figure != REACHED, key.group == TIME, key.group == CONTEXT, -(pair.changes[key].ratio or 0)

    texts = [f"{key} {change_text(key, pair.changes[key])}" for key in sorted(keys, key=rank)[:_MOST_NAMED]]
    if len(keys) > _MOST_NAMED:
        texts.append(f"and {len(keys) - _MOST_NAMED} more")
    return "; ".join(texts)
