"""Reading and wording a record's figures, so that an absent one stays absent and a lower bound says so."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctxcert.messages import label, measured
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1 import sample_pb2
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_aggregator.judge.evidence import Climb
from ctxcert_aggregator.judge.turn_kinds import CONFIRMED_BY, TIMED, Kind, Timing

ABSENT = "\N{EN DASH}"
AT_LEAST = "\N{GREATER-THAN OR EQUAL TO}"

# What a gate's code says in place of its verdict.
FORECAST = "forecast"
TOO_SMALL = "too_small"
_CODE_WORDS = {"too_close": "too close to the budget", FORECAST: "not tried", TOO_SMALL: "too small"}


class TimedTurns(NamedTuple):
    kind: Kind
    timing: Timing


# The kinds of turn for which a tier has latencies, by their field in TierResult, which is also their name in reports.
# They come from the judge's table, so a new kind needs no edit here.
TIMED_TURNS = {timing.record_field: TimedTurns(kind, timing) for kind, timing in TIMED.items() if timing.record_field}
# The names of the kinds that give a climb its name and its verdict.
CLIMBS = [name for name, turns in TIMED_TURNS.items() if turns.kind in CONFIRMED_BY.values()]


def latency_of(tier: pb.TierResult, turns: str) -> pb.Latency:
    """Return a tier's results for one kind of turn."""
    latency: pb.Latency = getattr(tier, turns)
    return latency


@dataclass(frozen=True)
class Metric:
    """One of the times that a turn is held to."""

    gate: str
    field: str  # its name in Latency, and in the profile
    title: str

    def budget_ms(self, profile: Profile, turns: str) -> float:
        """Return the budget of one kind of turn. Time per token has one budget for all."""
        if self is TIME_PER_TOKEN:
            return profile.decode_ms_per_token
        budget = TIMED_TURNS[turns].timing.budget(profile)
        return float(getattr(budget, self.field))

    def percentiles(self, tier: pb.TierResult, turns: str) -> pb.Percentiles:
        percentiles: pb.Percentiles = getattr(latency_of(tier, turns), self.field)
        return percentiles


FIRST_OUTPUT = Metric(gate="first_output", field="first_output_ms", title="first output")
TIME_PER_TOKEN = Metric(gate="decode", field="decode_ms_per_token", title="time per token")
TURN_TIME = Metric(gate="turn", field="turn_ms", title="turn time")
METRICS = (FIRST_OUTPUT, TIME_PER_TOKEN, TURN_TIME)


@dataclass(frozen=True)
class Figure:
    """A measured value. It is only a lower bound where late turns were cancelled."""

    value: float
    is_lower_bound: bool = False

    def __str__(self) -> str:
        if self.is_lower_bound:
            return AT_LEAST + format_ms(self.value)
        return format_ms(self.value)


def p50(percentiles: pb.Percentiles) -> Figure | None:
    """Return the median. Cancelled turns are the slowest, so it is exact while they are under half of all."""
    if not (percentiles.count and percentiles.HasField("p50")):
        return None
    return Figure(percentiles.p50, is_lower_bound=2 * percentiles.lower_bounds >= percentiles.count)


def p95(percentiles: pb.Percentiles) -> Figure | None:
    """Return the 95th percentile, which is a lower bound if any turn was cancelled."""
    if not (percentiles.count and percentiles.HasField("p95")):
        return None
    return Figure(percentiles.p95, is_lower_bound=percentiles.lower_bounds > 0)


def span(percentiles: pb.Percentiles) -> str:
    """Return "p50 to p95", or one figure where both read the same."""
    low = shown(p50(percentiles))
    high = shown(p95(percentiles))
    return low if low == high else f"{low} to {high}"


def shown(value: Any, format_value: Callable[[Any], str] = str) -> str:
    """Return a value as text, or a dash if it is absent."""
    return ABSENT if value is None else format_value(value)


def shown_field(message: Any, field: str, format_value: Callable[[float], str]) -> str:
    """Return an optional field as text, or a dash if it was not measured."""
    return shown(measured(message, field), format_value)


def count(tokens: float) -> str:
    return f"{tokens:,.0f}"


def context(tokens: int | None) -> str:
    """Return a context in words. 0 claims nothing, and None is not known."""
    if tokens is None:
        return "unknown"
    return format_tokens(tokens) if tokens else "none"


def score(probes: pb.Score) -> str:
    return f"{probes.hits}/{probes.count}" if probes.count else ABSENT


def code(enum: Any, value: int) -> str:
    """Return an enum value's short name, such as `new_session`. A newer release may send one with no name here."""
    return label(enum, value) if value in enum.values() else "unknown"


def words(enum: Any, value: int) -> str:
    """Return an enum value in words, such as "new session"."""
    return code(enum, value).replace("_", " ")


def gates_of_climb(tier: pb.TierResult, turns: str) -> list[pb.GateResult]:
    """Return the gates that can stop the climb to which these turns belong."""
    if TIMED_TURNS[turns].timing.climb == Climb.COLD:
        return [gate for gate in tier.gates if gate.stops_cold]
    return [gate for gate in tier.gates if gate.stops_warm]


def failed_gates(tier: pb.TierResult, turns: str) -> list[str]:
    """Return the gates that stopped the climb to which these turns belong."""
    names = [gate.gate for gate in gates_of_climb(tier, turns) if gate.verdict == pb.VERDICT_FAIL]
    return list(dict.fromkeys(names))


def gate_verdict(gate: pb.GateResult) -> str:
    """Return a gate's verdict in words. Its code says more than "inconclusive" or "not run"."""
    return _CODE_WORDS.get(gate.code) or words(pb.Verdict, gate.verdict)


def coded_verdict(gates: Sequence[pb.GateResult]) -> str | None:
    """Return the words for the first of the codes that any of the gates has, with the names of those gates."""
    for gate_code, text in _CODE_WORDS.items():
        names = dict.fromkeys(gate.gate for gate in gates if gate.code == gate_code)
        if names:
            return f"{text}: {', '.join(names)}"
    return None


def verdict_with_gates(verdict: pb.Verdict.ValueType, failed: list[str]) -> str:
    """Return a verdict in words, followed by the gates that failed."""
    if failed:
        return f"{words(pb.Verdict, verdict)}: {', '.join(failed)}"
    return words(pb.Verdict, verdict)


def turn_name(row: pb.Reuse) -> str:
    """Return the name of a reuse row: its kind, with its caller or its place in the conversation."""
    name = words(sample_pb2.TurnKind, row.kind)
    if row.kind == sample_pb2.TURN_KIND_NEW_SESSION:
        return f"{name}, {words(sample_pb2.Caller, row.caller)}"
    if row.history_turn:
        name += f" {row.history_turn}"
    if row.is_tool_step:
        name += ", tool step"
    return name


def reuse_outcome(row: pb.Reuse) -> str:
    """Return what happened to the stable context in these turns."""
    if not row.HasField("stable_reused"):
        return "unknown"
    return "reused" if row.stable_reused else "recomputed"


def stable_context(row: pb.Reuse) -> str:
    """Return what happened to the stable context, and say so if only the timing shows it."""
    if row.HasField("stable_reused") and row.inferred_from_timing:
        return f"{reuse_outcome(row)}, by timing"
    return reuse_outcome(row)
