"""Flagging a node that is clearly slower than its peers, or than it was. This passes or fails nothing."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.certificate_pb2 import Flag
from ctxcert.v1.record_pb2 import Record

SLOWER_THAN_PEERS = "slower_than_peers"
SLOWER_THAN_BEFORE = "slower_than_before"

# Median times in ms, by tier and by the figure's name.
Speeds = dict[tuple[int, str], float]

# These two figures follow the device, and hardly depend on the profile's workload.
_PER_TOKEN = "time per token"
_COLD_START = "cold first output"
_NOTICEABLE_MS = {_PER_TOKEN: 1, _COLD_START: 250}
_CLEARLY_SLOWER = 1.3


class _Comparison(NamedTuple):
    tier: int
    own_ms: float
    usual_ms: float


def speeds(record: Record) -> Speeds:
    """Return the figures that a record is compared by."""
    found: Speeds = {}
    for tier in record.tiers:
        if tier.warm.decode_ms_per_token.p50:
            found[tier.tokens, _PER_TOKEN] = tier.warm.decode_ms_per_token.p50
        if tier.cold.first_output_ms.p50:
            found[tier.tokens, _COLD_START] = tier.cold.first_output_ms.p50
    return found


def flags(model: str, own: Speeds, peers: Sequence[Speeds], last: Speeds) -> list[Flag]:
    """Return the flags of a record that is slower than its peers' records, or than the last one of its model."""
    found = []
    if sentence := _slower(own, peers):
        found.append(Flag(code=SLOWER_THAN_PEERS, sentence=f"{model}: {sentence} on other nodes with the same cell."))
    if sentence := _slower(own, [last]):
        found.append(Flag(code=SLOWER_THAN_BEFORE, sentence=f"{model}: {sentence} in its last run."))
    return found


def _slower(own: Speeds, others: Sequence[Speeds]) -> str | None:
    """Say which figure is slower, if any. It must be slower at most shared tiers, so one stray turn flags nothing."""
    for figure, noticeable_ms in _NOTICEABLE_MS.items():
        shared = _compare(figure, own, others)
        slower = [each for each in shared if _is_clearly_slower(each, noticeable_ms)]
        if len(slower) > len(shared) / 2:
            tier, own_ms, usual_ms = slower[-1]
            return f"{figure} at {format_tokens(tier)} is {format_ms(own_ms)}, against {format_ms(usual_ms)}"
    return None


def _compare(figure: str, own: Speeds, others: Sequence[Speeds]) -> list[_Comparison]:
    """Return one comparison for each tier that both sides reached, lowest first."""
    comparisons = []
    for tier in sorted(tier for tier, name in own if name == figure):
        theirs = [other[tier, figure] for other in others if (tier, figure) in other]
        if theirs:
            comparisons.append(_Comparison(tier, own_ms=own[tier, figure], usual_ms=statistics.median(theirs)))
    return comparisons


def _is_clearly_slower(comparison: _Comparison, noticeable_ms: float) -> bool:
    usual_ms = comparison.usual_ms
    return comparison.own_ms >= max(usual_ms * _CLEARLY_SLOWER, usual_ms + noticeable_ms)
