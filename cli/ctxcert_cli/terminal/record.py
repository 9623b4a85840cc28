"""A record for the terminal: the table of tiers, what failed, and the summary as the last line."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ctxcert.messages import label
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1 import sample_pb2
from ctxcert_aggregator.report.figures import failed_gates, verdict_words
from ctxcert_aggregator.report.text import printable

_STYLES = {pb.VERDICT_PASS: "green", pb.VERDICT_FAIL: "red", pb.VERDICT_INCONCLUSIVE: "yellow"}


def print_record(record: pb.Record, summary: str = "") -> None:
    """A record that has ended needs another summary, since its own may say that it is certified."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120

    def line(text: str, style: str = "") -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    console.print(_tier_table(record))
    for tier in record.tiers:
        for gate in tier.gates:
            if gate.verdict == pb.VERDICT_FAIL or (
                gate.verdict == pb.VERDICT_INCONCLUSIVE and not record.HasField("interruption")
            ):
                line(f"{format_tokens(tier.tokens)} {gate.gate}: {gate.sentence}")
        if tier.set_aside:
            line(f"{format_tokens(tier.tokens)}: {tier.set_aside} turns were set aside for other use of the backend.")
    for text in (_short_context(record), _new_sessions(record), record.confidence, *record.remarks):
        if text:
            line(text)
    contexts = {"Fits": record.fits_context, "cold": record.cold_context, "warm": record.warm_context}
    kind = ", ".join(filter(None, (record.hardware_class, record.cell_reading)))
    figures = ", ".join(f"{name} {format_tokens(tokens)}" for name, tokens in contexts.items())
    line(f"{figures}{f' ({kind})' if kind else ''}.")
    for reservation in record.reservations:
        line(f"Not certifiable: {reservation.sentence}")
    line(summary or record.summary, "bold")


def _tier_table(record: pb.Record) -> Table:
    profile = record.profile
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption="Times are p95.", caption_justify="left")
    for heading in ("Tier", "Turns", "Missed", "First\noutput", "Per\ntoken", "Turn", "Probes", "Verdict"):
        table.add_column(heading, justify="left" if heading in ("Tier", "Turns", "Verdict") else "right")
    for name, budget in (("cold", profile.cold), ("warm", profile.warm)):
        limits = (budget.first_output_ms, profile.decode_ms_per_token, budget.turn_ms)
        table.add_row("budget" * (name == "cold"), name, "", *map(format_ms, limits), style="dim")
    for tier in record.tiers:
        score = tier.quality.total
        first = [format_tokens(tier.tokens), f"{score.hits}/{score.count}" if score.count else ""]
        rows = [(name, getattr(tier, name)) for name in ("cold", "warm", "history")]
        rows = [(name, turns) for name, turns in rows if turns.hits + turns.misses]
        if not rows:
            table.add_row(
                first[0], "", "", "", "", "", first[1], _verdict(tier.verdict, False, list(tier.failed_gates))
            )
        for name, turns in rows:
            table.add_row(
                first[0],
                name,
                f"{turns.misses}/{turns.hits + turns.misses}",
                *map(_p95, (turns.first_output_ms, turns.decode_ms_per_token, turns.turn_ms)),
                first[1],
                "" if name == "history" else _verdict(turns.verdict, turns.confirmed, failed_gates(tier, name)),
            )
            first = ["", ""]
    return table


def _p95(spread: pb.Percentiles) -> str:
    return ">" * bool(spread.lower_bounds) + format_ms(spread.p95) if spread.count else "-"


def _verdict(verdict: pb.Verdict.ValueType, confirmed: bool, failed: list[str]) -> Text:
    return Text(printable(verdict_words(verdict, confirmed, failed)), style=_STYLES.get(verdict, "dim"))


def _short_context(record: pb.Record) -> str:
    scores = sorted(record.short_context_quality.by_kind.items())
    listed = ", ".join(f"{name} {score.hits}/{score.count}" for name, score in scores)
    return f"Probes at short context: {listed}." if scores else ""


def _new_sessions(record: pb.Record) -> str:
    rows = [row for row in record.reuse_slope if row.kind == sample_pb2.TURN_KIND_NEW_SESSION]
    rows = [row for row in rows if row.tier_tokens == rows[-1].tier_tokens and row.HasField("stable_reused")]
    found = ", ".join(
        f"{'reused' if row.stable_reused else 'recomputed'} by {label(sample_pb2.Caller, row.caller)}"
        f" ({format_ms(row.turn_ms)}{', inferred from timing' * row.inferred_from_timing})"
        for row in rows
    )
    return f"In a new session at {format_tokens(rows[0].tier_tokens)} the stable context was {found}." if rows else ""
