"""The rows of the tier table and of the list of gates. The terminal and the reports only lay them out."""

from collections.abc import Sequence
from dataclasses import dataclass

from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1.policy_pb2 import Profile
from ctxcert_aggregator.judge.turn_kinds import CONFIRMED_BY, TIMED
from ctxcert_aggregator.report import figures
from ctxcert_aggregator.report.figures import CLIMBS, METRICS, TIMED_TURNS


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
    verdict: pb.Verdict.ValueType | None = None  # None for turns that only count towards another row's climb
    verdict_text: str = ""


@dataclass(frozen=True)
class GateRow:
    tier: str
    gate: str
    verdict: pb.Verdict.ValueType
    sentence: str


def budget_rows(profile: Profile) -> list[BudgetRow]:
    """Return a row for each climb, and one for any other kind of turn whose budgets differ from its climb's."""
    rows = []
    for name, turns in TIMED_TURNS.items():
        climb_timing = TIMED[CONFIRMED_BY[turns.timing.climb]]
        if name in CLIMBS or turns.timing.budget(profile) != climb_timing.budget(profile):
            limits = [format_ms(metric.budget_ms(profile, name)) for metric in METRICS]
            rows.append(BudgetRow(name, limits))
    return rows


def tier_rows(tier: pb.TierResult) -> list[TierRow]:
    """Return a row for each kind of turn that was timed at a tier, or one row with the tier's verdict if none was."""
    name = format_tokens(tier.tokens)
    probes = figures.score(tier.quality.total) if tier.quality.total.count else ""
    rows = []
    for turns in TIMED_TURNS:
        latency = figures.latency_of(tier, turns)
        total = latency.hits + latency.misses
        if not total:
            continue
        verdict = None
        verdict_text = ""
        if turns in CLIMBS:
            verdict = latency.verdict
            verdict_text = _verdict_text(verdict, figures.failed_gates(tier, turns), confirmed=latency.confirmed)
        row = TierRow(
            tier=name,
            probes=probes,
            turns=turns,
            missed=f"{latency.misses}/{total}",
            times=[metric.percentiles(tier, turns) for metric in METRICS],
            verdict=verdict,
            verdict_text=verdict_text,
        )
        rows.append(row)
    if rows:
        return rows
    verdict_text = _verdict_text(tier.verdict, list(tier.failed_gates), confirmed=False)
    return [TierRow(tier=name, probes=probes, verdict=tier.verdict, verdict_text=verdict_text)]


def _verdict_text(verdict: pb.Verdict.ValueType, failed: list[str], *, confirmed: bool) -> str:
    if verdict == pb.VERDICT_PASS:
        return "pass, confirmed" if confirmed else "pass, screened"
    return figures.verdict_with_gates(verdict, failed)


def gate_rows(tier: pb.TierResult) -> list[GateRow]:
    name = format_tokens(tier.tokens)
    return [GateRow(tier=name, gate=gate.gate, verdict=gate.verdict, sentence=gate.sentence) for gate in tier.gates]
