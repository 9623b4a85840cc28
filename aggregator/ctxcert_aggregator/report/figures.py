"""Reading a record's figures, so that an absent one stays absent and a lower bound says so."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ctxcert.messages import label, measured
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1 import sample_pb2
from ctxcert.v1.policy_pb2 import Profile

ABSENT = "\N{EN DASH}"
AT_LEAST = "\N{GREATER-THAN OR EQUAL TO}"
TURNS = ("cold", "warm", "history")


@dataclass(frozen=True)
class Metric:
    gate: str
    field: str  # of Latency
    title: str

    def budget_ms(self, profile: Profile, turns: str) -> float:
        budget = profile.cold if turns == "cold" else profile.warm
        return float(getattr(profile if self.gate == "decode" else budget, self.field))

    def spread(self, tier: pb.TierResult, turns: str) -> pb.Percentiles:
        found: pb.Percentiles = getattr(getattr(tier, turns), self.field)
        return found


METRICS = (
    Metric("first_output", "first_output_ms", "first output"),
    Metric("decode", "decode_ms_per_token", "time per token"),
    Metric("turn", "turn_ms", "turn time"),
)


@dataclass(frozen=True)
class Figure:
    value: float
    is_lower_bound: bool = False

    def __str__(self) -> str:
        return AT_LEAST * self.is_lower_bound + format_ms(self.value)


def percentile(spread: pb.Percentiles, name: str) -> Figure | None:
    """Cancelled turns are the slowest, so the median is exact while they are under half of all."""
    value = measured(spread, name) if spread.count else None
    is_bound = 2 * spread.lower_bounds >= spread.count if name == "p50" else spread.lower_bounds > 0
    return None if value is None else Figure(value, is_bound)


def shown(value: Any, form: Callable[[Any], str] = str) -> str:
    return ABSENT if value is None else form(value)


def count(tokens: float) -> str:
    return f"{tokens:,.0f}"


def context(tokens: int) -> str:
    return format_tokens(tokens) if tokens else "none"


def fits_tokens(record: pb.Record) -> int | None:
    """0 is also what a record holds when nothing showed whether the model fits."""
    refused = any("fit" in tier.failed_gates for tier in record.tiers[:1])
    return record.fits_context if record.fits_context or refused else None


def fits(record: pb.Record) -> str:
    tokens = fits_tokens(record)
    return "unknown" if tokens is None else context(tokens)


def score(found: pb.Score) -> str:
    return f"{found.hits}/{found.count}" if found.count else ABSENT


def words(enum: Any, value: int) -> str:
    """A newer aggregator may send values that have no name here."""
    return label(enum, value).replace("_", " ") if value in enum.values() else "unknown"


def failed_gates(tier: pb.TierResult, turns: str) -> list[str]:
    """Those that stopped the climb which these turns belong to."""
    stops = "stops_cold" if turns == "cold" else "stops_warm"
    return list(dict.fromkeys(g.gate for g in tier.gates if g.verdict == pb.VERDICT_FAIL and getattr(g, stops)))


def verdict_words(verdict: pb.Verdict.ValueType, confirmed: bool, failed: list[str]) -> str:
    if verdict == pb.VERDICT_PASS:
        return "pass, confirmed" if confirmed else "pass, screened"
    return words(pb.Verdict, verdict) + f": {', '.join(failed)}" * bool(failed)


def turn_name(row: pb.Reuse) -> str:
    name = words(sample_pb2.TurnKind, row.kind)
    if row.kind == sample_pb2.TURN_KIND_NEW_SESSION:
        return f"{name}, {words(sample_pb2.Caller, row.caller)}"
    return f"{name} {row.history_turn}" if row.history_turn else name
