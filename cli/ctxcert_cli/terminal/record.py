"""A record laid out for the terminal: the table of tiers, what failed, and the verdict as the last line.

The rows and figures are those of the reports. Only the layout is decided here.
"""

from datetime import UTC, datetime

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ctxcert.scope import scope_of, scope_sentence, users_in_words
from ctxcert.text.printable import printable
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1.sample_pb2 import Caller
from ctxcert_aggregator.judge.record.obstacle import obstacle_of
from ctxcert_aggregator.report import figures, rows, waits
from ctxcert_aggregator.report.view import RecordView

_PIPED_WIDTH = 120
_VERDICT_STYLES: dict[int | None, str] = {
    pb.VERDICT_PASS: "green",
    pb.VERDICT_FAIL: "red",
    pb.VERDICT_INCONCLUSIVE: "yellow",
}


def print_record(record: pb.Record, *, has_ended: bool = False) -> None:
    """Print a record. One that has ended is not called certified."""
    view = RecordView(record, datetime.now(UTC))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(_tier_table(view))
    for line in _notes(view):
        console.print(printable(line), soft_wrap=True)
    console.print(printable(verdict_line(record, has_ended=has_ended)), style="bold", soft_wrap=True)


def verdict_line(record: pb.Record, *, has_ended: bool = False) -> str:
    """Return what a record gives, what stopped the next tier, and the scope.

    The record's own summary says the same, in the form that programs of release 0.2.0 can cut up.
    """
    scope = scope_of(record)
    claim = _past_claim(record) if has_ended else _claim(record)
    conditions = f"profile {record.latency_tier}, {users_in_words(scope.users)}"
    return f"{claim} ({conditions}). {obstacle_of(record)} {scope_sentence(scope)}"


def _claim(record: pb.Record) -> str:
    if record.certified_context:
        return f"Certified for {format_tokens(record.certified_context)} tokens"
    if record.provisional_context:
        return f"Provisional, not certified: {format_tokens(record.provisional_context)} tokens"
    return "Nothing is certified"


def _past_claim(record: pb.Record) -> str:
    if record.certified_context:
        return f"When issued, it gave {format_tokens(record.certified_context)} tokens"
    if record.provisional_context:
        return f"When issued, it gave {format_tokens(record.provisional_context)} tokens provisionally"
    return "When issued, it gave nothing"


def reservation_lines(record: pb.Record) -> list[str]:
    return [f"Cannot be certified (reservation {each.code}): {each.sentence}" for each in record.reservations]


def _tier_table(view: RecordView) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        caption="Times are p95. Cold turns read the whole prompt; warm turns reuse the cache.",
        caption_justify="left",
    )
    table.add_column("Tier")
    table.add_column("Turns")
    for heading in ("Missed", "First\noutput", "Per\ntoken", "Turn", "Probes"):
        table.add_column(heading, justify="right")
    table.add_column("Verdict")

    for index, budget in enumerate(view.budget_rows):
        name = "budget" if index == 0 else ""
        table.add_row(name, budget.turns, "", *budget.limits, style="dim")
    previous_tier = None
    for row in view.tier_rows:
        # What belongs to the whole tier is shown in its first row only.
        starts_tier = row.tier != previous_tier
        previous_tier = row.tier
        name = row.tier if starts_tier else ""
        probes = row.probes if starts_tier else ""
        times = [_p95(percentiles) for percentiles in row.times] or ["" for _ in figures.METRICS]
        verdict = Text(printable(row.verdict_text), style=_VERDICT_STYLES.get(row.verdict, "dim"))
        table.add_row(name, row.turns, row.missed, *times, probes, verdict if row.verdict_text else "")
    return table


def _p95(percentiles: pb.Percentiles) -> str:
    """Return the p95 in ASCII, which every terminal can print."""
    figure = figures.p95(percentiles)
    if figure is None:
        return "-"
    if figure.is_lower_bound:
        return f">{format_ms(figure.value)}"
    return format_ms(figure.value)


def _notes(view: RecordView) -> list[str]:
    """Return the lines between the table and the summary."""
    record = view.record
    lines = _tier_notes(record)
    if view.short_context_scores:
        lines.append(f"Probes at short context: {view.short_context_scores}.")
    if view.new_sessions:
        lines.append(_new_sessions(view.new_sessions))
    lines += waits.lines(view)
    lines.append(view.support)
    lines += record.remarks
    lines.append(_contexts(view))
    lines += reservation_lines(record)
    return [line for line in lines if line]


def _tier_notes(record: pb.Record) -> list[str]:
    """Return a line for each gate that did not pass, and for each tier at which turns were set aside."""
    verdicts = {pb.VERDICT_FAIL}
    if not record.HasField("interruption"):  # otherwise the summary says why gates stayed open
        verdicts.add(pb.VERDICT_INCONCLUSIVE)
    lines = []
    for tier in record.tiers:
        stopped = [row for row in rows.gate_rows(tier) if row.verdict in verdicts or row.was_not_tried]
        lines += [f"{row.tier} (gate {row.gate}): {row.sentence}" for row in stopped]
        if tier.set_aside:
            name = format_tokens(tier.tokens)
            lines.append(f"{name}: {tier.set_aside} turns were not counted, because the server had other work.")
    return lines


def _new_sessions(sessions: list[pb.Reuse]) -> str:
    outcomes = []
    for session in sessions:
        details = format_ms(session.turn_ms) if session.HasField("turn_ms") else "not timed"
        if session.inferred_from_timing:
            details += ", inferred from timing"
        outcomes.append(f"{figures.reuse_outcome(session)} by {figures.code(Caller, session.caller)} ({details})")
    tier = format_tokens(sessions[0].tier_tokens)
    return f"In a new session at {tier} the stable context was {', '.join(outcomes)}."


def _contexts(view: RecordView) -> str:
    contexts = view.contexts
    line = (
        f"Largest context: in memory {contexts['fits']}, cold turns {contexts['cold']}, warm turns {contexts['warm']}"
    )
    if view.hardware_class:
        line += f" ({view.hardware_class})"
    return f"{line}."
