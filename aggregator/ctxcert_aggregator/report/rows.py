"""The rows of the tier table and of the list of gates. The terminal and the reports only lay them out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ctxcert.messages import measured
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_aggregator.judge.turn_kinds import CONFIRMED_BY, TIMED
from ctxcert_aggregator.report import figures
from ctxcert_aggregator.report.figures import CLIMBS, METRICS, TIMED_TURNS, Metric


@dataclass(frozen=True)
class BudgetRow:
    turns: str
    limits: Sequence[str]  # one for each of METRICS


@dataclass(frozen=True)
class TierRow:
    """One kind of turn at one tier. A tier without a timed turn has one row, with no `turns`, `missed` or `times`."""

    tier: str
    probes: str  # the score of the whole tier; empty if no probe was scored
    turns: str = ""
    missed: str = ""
    times: Sequence[pb.Percentiles] = ()  # one for each of METRICS
    verdict: pb.Verdict.ValueType | None = None  # None where another row of the climb has the verdict
    verdict_text: str = ""
    prompt_tokens: float | None = None
    completion_tokens: float | None = None


@dataclass(frozen=True)
class GateRow:
    tier: str
    gate: str
    verdict: pb.Verdict.ValueType
    sentence: str
    verdict_text: str
    was_not_tried: bool  # a forecast spared the tier its turns, or it is too small for the agent


def budget_rows(profile: Profile) -> list[BudgetRow]:
    """Return a row for each climb, and one for any other kind of turn whose budgets differ from its climb's."""
    rows = []
    for name, turns in TIMED_TURNS.items():
        climb_timing = TIMED[CONFIRMED_BY[turns.timing.climb]]
        if name in CLIMBS or turns.timing.budget(profile) != climb_timing.budget(profile):
            limits = [format_ms(metric.budget_ms(profile, name)) for metric in METRICS]
            rows.append(BudgetRow(name, limits))
    return rows


def tier_rows(tier: pb.TierResult, profile: Profile) -> list[TierRow]:
    """Return a row for each kind of turn that was timed at a tier, or one row with the tier's verdict if none was.

    A climb that was not tried for a stated reason has a row too, beside those of the climb that went on.
    """
    name = format_tokens(tier.tokens)
    probes = figures.score(tier.quality.total) if tier.quality.total.count else ""
    rows = []
    for turns in TIMED_TURNS:
        latency = figures.latency_of(tier, turns)
        gates = figures.gates_of_climb(tier, turns)
        row = _with_verdict(TierRow(tier=name, probes=probes, turns=turns), tier, profile)
        if latency.hits or latency.misses:
            rows.append(_with_figures(row, tier))
        elif turns in CLIMBS and figures.coded_verdict(gates):
            rows.append(row)
    if any(row.times for row in rows):
        return rows
    verdict_text = _verdict_text(tier.verdict, list(tier.failed_gates), tier.gates, confirmed=False)
    return [TierRow(tier=name, probes=probes, verdict=tier.verdict, verdict_text=verdict_text)]


def _with_verdict(row: TierRow, tier: pb.TierResult, profile: Profile) -> TierRow:
    """Give a row the verdict of its climb, unless other turns caused that. The row of those turns then has it."""
    latency = figures.latency_of(tier, row.turns)
    stopping = [gate for gate in figures.gates_of_climb(tier, row.turns) if _stops(gate, latency.verdict)]
    own = [gate for gate in stopping if row.turns in _causes(gate, tier, row.turns, profile)]
    if not own and row.turns not in CLIMBS:
        return row
    if stopping and not own:
        others = dict.fromkeys(turns for gate in stopping for turns in _causes(gate, tier, row.turns, profile))
        return replace(row, verdict_text=f"see {', '.join(others)}")
    failed = list(dict.fromkeys(gate.gate for gate in own if gate.verdict == pb.VERDICT_FAIL))
    text = _verdict_text(latency.verdict, failed, own, confirmed=latency.confirmed)
    return replace(row, verdict=latency.verdict, verdict_text=text)


def _stops(gate: pb.GateResult, verdict: pb.Verdict.ValueType) -> bool:
    """Return whether a gate is a reason for its climb's verdict. Beside a failure, only failures are."""
    if verdict == pb.VERDICT_FAIL:
        return gate.verdict == pb.VERDICT_FAIL
    return bool(gate.code)


def _causes(gate: pb.GateResult, tier: pb.TierResult, turns: str, profile: Profile) -> list[str]:
    """Return the kinds of turn, in the climb of these turns, whose times a gate did not pass.

    A gate that is not about times gets the kind that the climb is named after.
    """
    climb = TIMED_TURNS[turns].timing.climb
    kinds = [name for name, each in TIMED_TURNS.items() if each.timing.climb == climb]
    named_kind = [name for name in kinds if name in CLIMBS]
    metric = next((each for each in METRICS if each.gate == gate.gate), None)
    if metric is None:
        return named_kind
    over = [name for name in kinds if _is_over_budget(metric, tier, name, gate, profile)]
    if gate.verdict != pb.VERDICT_FAIL:
        return over or named_kind
    missed = [name for name in kinds if figures.latency_of(tier, name).misses]
    return over or missed or named_kind


def _is_over_budget(metric: Metric, tier: pb.TierResult, turns: str, gate: pb.GateResult, profile: Profile) -> bool:
    """Return whether the figure that a gate went by is over the budget: the p95, or else how high that may be."""
    times = metric.percentiles(tier, turns)
    figure_ms = times.p95 if gate.verdict == pb.VERDICT_FAIL else times.p95_bound
    return figure_ms > metric.budget_ms(profile, turns)


def _with_figures(row: TierRow, tier: pb.TierResult) -> TierRow:
    latency = figures.latency_of(tier, row.turns)
    return replace(
        row,
        missed=f"{latency.misses}/{latency.hits + latency.misses}",
        times=[metric.percentiles(tier, row.turns) for metric in METRICS],
        prompt_tokens=measured(latency, "prompt_tokens"),
        completion_tokens=measured(latency, "completion_tokens"),
    )


def _verdict_text(
    verdict: pb.Verdict.ValueType, failed: list[str], gates: Sequence[pb.GateResult], *, confirmed: bool
) -> str:
    if verdict == pb.VERDICT_PASS:
        return "pass, confirmed" if confirmed else "pass, screened"
    if verdict != pb.VERDICT_FAIL and (coded := figures.coded_verdict(gates)):
        return coded
    return figures.verdict_with_gates(verdict, failed)


def gate_rows(tier: pb.TierResult) -> list[GateRow]:
    return [
        GateRow(
            tier=format_tokens(tier.tokens),
            gate=gate.gate,
            verdict=gate.verdict,
            sentence=gate.sentence,
            verdict_text=figures.gate_verdict(gate),
            was_not_tried=gate.code in (figures.FORECAST, figures.TOO_SMALL),
        )
        for gate in tier.gates
    ]
