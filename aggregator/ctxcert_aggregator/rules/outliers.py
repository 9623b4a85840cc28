"""A node that is clearly slower than its peers, or than it was. That passes or fails nothing."""

import statistics
from collections.abc import Sequence

from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.certificate_pb2 import Flag
from ctxcert.v1.record_pb2 import Record

# Medians by tier and figure. These two follow the device, and hardly depend on the profile's workload.
Speeds = dict[tuple[int, str], float]

_CLEARLY = 1.3
_NOTICEABLE_MS = {"time per token": 1, "cold first output": 250}


def speeds(record: Record) -> Speeds:
    found: Speeds = {}
    for tier in record.tiers:
        figures = {"time per token": tier.warm.decode_ms_per_token, "cold first output": tier.cold.first_output_ms}
        found |= {(tier.tokens, name): spread.p50 for name, spread in figures.items() if spread.p50}
    return found


def flags(model: str, own: Speeds, peers: Sequence[Speeds], last: Speeds) -> list[Flag]:
    comparisons = (
        ("slower_than_peers", peers, "on other nodes with the same cell"),
        ("slower_than_before", [last], "in its last run"),
    )
    return [
        Flag(code=code, sentence=f"{model}: {sentence} {where}.")
        for code, others, where in comparisons
        if (sentence := _slower(own, others))
    ]


def _slower(own: Speeds, others: Sequence[Speeds]) -> str | None:
    """A figure must be slower at most of the tiers that both sides reached, so that one stray turn flags nothing."""
    for name, noticeable_ms in _NOTICEABLE_MS.items():
        shared = [
            (key[0], own[key], statistics.median(theirs))
            for key in sorted(own)
            if key[1] == name and (theirs := [other[key] for other in others if key in other])
        ]
        slower = [row for row in shared if row[1] >= max(row[2] * _CLEARLY, row[2] + noticeable_ms)]
        if 2 * len(slower) > len(shared):
            tier, mine, usual = slower[-1]
            return f"{name} at {format_tokens(tier)} is {format_ms(mine)}, against {format_ms(usual)}"
    return None
