"""The two slopes: how figures grow from tier to tier, and what each kind of turn reuses."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ctxcert.messages import measured
from ctxcert.v1.record_pb2 import Growth, Percentiles, Reuse, Score, TierResult
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.climb.ladder import Ladder
from ctxcert_aggregator.judge.samples.percentiles import percentiles
from ctxcert_aggregator.judge.samples.reuse import CacheUse, cache_use
from ctxcert_aggregator.judge.samples.turns import undisturbed
from ctxcert_aggregator.judge.turn_kinds import TURN_KINDS

_REUSE_KINDS = [kind for kind, spec in TURN_KINDS.items() if spec.reused_share is not None]
# The fields of Sample whose medians go into the fields of Reuse with the same names.
_COUNTS = [
    "prompt_tokens",
    "completion_tokens",
    "stable_tokens",
    "suffix_tokens",
    "reused_tokens",
    "prefilled_tokens",
    "dropped_tokens",
    "routing_tokens",
    "routing_reused_tokens",
]
# Of these it is the p50, which is the lower of two middle values, so that a time reads the same as in a tier's result.
_TIMES = [
    "prefill_ms",
    "ensure_prefix_ms",
    "prefill_suffix_ms",
    "decode_ms",
    "turn_ms",
    "first_output_ms",
    "routing_ms",
]


def growth(tiers: Sequence[TierResult]) -> Iterator[Growth]:
    """Yield the ratios between each two neighbouring tiers that have a figure in common."""
    for low, high in itertools.pairwise(tiers):
        ratios = {
            "cold_first_output": _time_ratio(low.cold.first_output_ms, high.cold.first_output_ms),
            "cold_turn": _time_ratio(low.cold.turn_ms, high.cold.turn_ms),
            "warm_first_output": _time_ratio(low.warm.first_output_ms, high.warm.first_output_ms),
            "warm_decode": _time_ratio(low.warm.decode_ms_per_token, high.warm.decode_ms_per_token),
            "warm_turn": _time_ratio(low.warm.turn_ms, high.warm.turn_ms),
            "quality": _score_ratio(low.quality.total, high.quality.total),
        }
        if any(ratio is not None for ratio in ratios.values()):
            yield Growth(from_tokens=low.tokens, to_tokens=high.tokens, **ratios)


def _time_ratio(low: Percentiles, high: Percentiles) -> float | None:
    """Return the ratio of the medians, unless one of them may be only a lower bound."""
    both_exact = all(side.count > 2 * side.lower_bounds for side in (low, high))
    if not both_exact or not low.p50:
        return None
    return high.p50 / low.p50


def _score_ratio(low: Score, high: Score) -> float | None:
    if not low.hits or not high.count:
        return None
    return (high.hits / high.count) / (low.hits / low.count)


def reuse(ladder: Ladder) -> Iterator[Reuse]:
    """Yield a row for each tier, kind of turn, caller and position in a conversation."""
    for rung in ladder.rungs:
        cache = cache_use(rung.tier.evidence, rung.tokens)
        groups = defaultdict(list)
        for turn in undisturbed(rung.tier.samples(*_REUSE_KINDS)):
            groups[turn.kind, turn.caller, turn.history_turn].append(turn)
        for key in sorted(groups):
            yield _reuse_row(groups[key], cache)


def _reuse_row(turns: Sequence[Sample], cache: CacheUse) -> Reuse:
    first = turns[0]
    row = Reuse(
        tier_tokens=first.tier_tokens,
        kind=first.kind,
        caller=first.caller,
        history_turn=first.history_turn,
        count=len(turns),
        is_tool_step=first.agent.is_tool_step,
    )
    for name in _COUNTS:
        if values := _measured_in(turns, name):
            setattr(row, name, statistics.median(values))
    for name in _TIMES:
        if values := _measured_in(turns, name):
            setattr(row, name, percentiles(values).p50)
    if reused := [cache.kept_some(loss) for turn in turns if (loss := cache.loss(turn))]:
        row.stable_reused = reused.count(True) > reused.count(False)
        row.inferred_from_timing = not row.HasField("reused_tokens")
    if row.history_turn and row.HasField("prefilled_tokens"):
        row.recomputed_history_tokens = statistics.median(_recomputed_history(turn) for turn in turns)
    return row


def _measured_in(turns: Sequence[Sample], name: str) -> list[float]:
    readings = [measured(turn, name) for turn in turns]
    return [value for value in readings if value is not None]


def _recomputed_history(turn: Sample) -> int:
    """Return what was computed of the suffix beyond its new text. A few of these tokens are the template's."""
    if turn.history_turn <= 1:
        return 0
    computed_suffix = min(turn.prefilled_tokens, turn.suffix_tokens)
    return max(0, computed_suffix - turn.new_tokens)
