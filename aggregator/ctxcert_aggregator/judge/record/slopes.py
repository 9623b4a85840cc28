"""The two slopes: how figures grow from tier to tier, and what each kind of turn reuses."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ctxcert.messages import measured
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.record_pb2 import Growth, Percentiles, Reuse, TierResult
from ctxcert_aggregator.judge.evidence import Evidence, disturbance
from ctxcert_aggregator.judge.turns import cold_prefill_ms, completed, stable_reused

_KINDS = (pb.TURN_KIND_COLD, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY, pb.TURN_KIND_NEW_SESSION)
_FIGURES = [
    "stable_tokens",
    "suffix_tokens",
    "reused_tokens",
    "prefilled_tokens",
    "dropped_tokens",
    "prefill_ms",
    "ensure_prefix_ms",
    "prefill_suffix_ms",
    "decode_ms",
    "turn_ms",
]


def growth(tiers: Sequence[TierResult]) -> Iterator[Growth]:
    for low, high in itertools.pairwise(tiers):
        ratios = {
            "cold_first_output": _ratio(low.cold.first_output_ms, high.cold.first_output_ms),
            "cold_turn": _ratio(low.cold.turn_ms, high.cold.turn_ms),
            "warm_first_output": _ratio(low.warm.first_output_ms, high.warm.first_output_ms),
            "warm_decode": _ratio(low.warm.decode_ms_per_token, high.warm.decode_ms_per_token),
            "warm_turn": _ratio(low.warm.turn_ms, high.warm.turn_ms),
        }
        before, after = low.quality.total, high.quality.total
        if before.hits and after.count:
            ratios["quality"] = (after.hits / after.count) / (before.hits / before.count)
        if any(ratio is not None for ratio in ratios.values()):
            yield Growth(from_tokens=low.tokens, to_tokens=high.tokens, **ratios)


def _ratio(low: Percentiles, high: Percentiles) -> float | None:
    """None where a median may be only a lower bound."""
    exact = all(side.count > 2 * side.lower_bounds for side in (low, high))
    return high.p50 / low.p50 if exact and low.p50 else None


def reuse(evidence: Evidence, tier: int) -> Iterator[Reuse]:
    cold_rate = cold_prefill_ms(evidence.at(tier))
    groups = defaultdict(list)
    for turn in evidence.at(tier, *_KINDS):
        if completed(turn) and not disturbance(turn):
            groups[turn.kind, turn.caller, turn.history_turn].append(turn)
    for (kind, caller, position), turns in sorted(groups.items()):
        row = Reuse(tier_tokens=tier, kind=kind, caller=caller, history_turn=position, count=len(turns))
        for name in _FIGURES:
            if values := [value for turn in turns if (value := measured(turn, name)) is not None]:
                setattr(row, name, statistics.median(values))
        if found := [reused for turn in turns if (reused := stable_reused(turn, cold_rate)) is not None]:
            row.stable_reused = 2 * sum(found) > len(found)
            row.inferred_from_timing = not row.HasField("reused_tokens")
        if position and row.HasField("prefilled_tokens"):
            row.recomputed_history_tokens = statistics.median(map(_recomputed_history, turns))
        yield row


def _recomputed_history(turn: pb.Sample) -> int:
    """What was computed of the suffix beyond its new text. A few of these tokens are the template's."""
    return max(0, min(turn.prefilled_tokens, turn.suffix_tokens) - turn.new_tokens) if turn.history_turn > 1 else 0
