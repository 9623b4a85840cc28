"""A record as Markdown: the verdict and the tables."""

from collections.abc import Iterable

from ctxcert_aggregator.report import origin, tables, waits
from ctxcert_aggregator.report.table import Table
from ctxcert_aggregator.report.text import markdown_text
from ctxcert_aggregator.report.view import RecordView

_SECTIONS = (
    tables.contexts,
    tables.latency,
    tables.agent,
    tables.growth,
    waits.table,
    tables.decode_bound,
    tables.reuse,
    tables.quality,
    tables.obstacles,
    origin.facts,
    origin.provenance,
)


def as_markdown(view: RecordView) -> str:
    blocks = [f"# {markdown_text(view.verdict)}"]
    blocks += [markdown_text(paragraph) for paragraph in _opening(view)]
    for make_table in _SECTIONS:
        table = make_table(view)
        if table.rows or table.note:
            blocks += [f"## {table.title}", _table(table), markdown_text(table.note)]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _opening(view: RecordView) -> list[str]:
    """Return the paragraphs between the verdict and the first table. Some may be empty."""
    record = view.record
    paragraphs = [view.explanation, view.scope] if view.has_ended else [view.scope, view.explanation]
    paragraphs += [f"{view.model} on {record.node}: {view.setting}.", view.validity]
    paragraphs += [f"Cannot be certified: {reservation.sentence}" for reservation in record.reservations]
    paragraphs += [f"Flagged: {flag.sentence}" for flag in view.flags]
    paragraphs.append(view.support)
    paragraphs += record.remarks
    paragraphs += record.cell.notes
    return paragraphs


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    lines = [
        _line(column.heading for column in table.columns),
        _line("--:" if column.is_figure else "---" for column in table.columns),
    ]
    for row in table.rows:
        lines.append(_line(markdown_text(value) for value in row))
    return "\n".join(lines)


def _line(values: Iterable[str]) -> str:
    return f"| {' | '.join(values)} |"
