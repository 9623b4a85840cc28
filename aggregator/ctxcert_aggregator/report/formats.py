"""A finding as a file: HTML, Markdown, CSV or JSON. Each carries its status, and no figure outlives that."""

import csv
import io
import json
from collections.abc import Iterator

from ctxcert.messages import measured, to_json
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1.cell_pb2 import ResultClass
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.report import figures, tables
from ctxcert_aggregator.report.comparison import Comparison
from ctxcert_aggregator.report.html import environment
from ctxcert_aggregator.report.text import markdown_text, spreadsheet_text
from ctxcert_aggregator.report.view import RecordView


def as_html(finding: RecordView) -> str:
    return environment().get_template("report.html").render(finding=finding)


def as_markdown(finding: RecordView) -> str:
    record = finding.record
    opening = [finding.explanation, f"{finding.model} on {record.node}: {finding.setting}.", finding.validity]
    opening += [f"Not certifiable: {each.sentence}" for each in record.reservations]
    opening += [f"Flagged: {flag.sentence}" for flag in finding.flags]
    opening += [record.confidence, *record.remarks, *record.cell.notes]
    blocks = [f"# {markdown_text(finding.verdict)}", *(markdown_text(text) for text in opening if text)]
    of_record = (tables.latency, tables.growth, tables.decode_bound, tables.reuse, tables.quality, tables.obstacles)
    for table in [tables.contexts(finding), *(make(record) for make in (*of_record, tables.facts, tables.provenance))]:
        blocks += [f"## {table.title}", _markdown_table(table), markdown_text(table.note)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_table(table: tables.Table) -> str:
    lines = [[name for name, _ in table.columns], ["--:" if is_figure else "---" for _, is_figure in table.columns]]
    lines += [list(map(markdown_text, row)) for row in table.rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if table.rows else ""


def as_csv(finding: RecordView) -> str:
    rows, out = list(_csv_rows(finding)), io.StringIO()
    writer = csv.writer(out)
    writer.writerows([list(row) for row in rows[:1]])
    writer.writerows(map(_csv_field, row.values()) for row in rows)
    return out.getvalue()


def _csv_field(value: str | float | None) -> str | float | None:
    return spreadsheet_text(value) if isinstance(value, str) else value and round(value, 3)


def _csv_rows(finding: RecordView) -> Iterator[dict[str, str | float | None]]:
    """One for each tier and kind of turn. An absent figure is an empty field."""
    record = finding.record
    whole: dict[str, str | float | None] = {
        "sequence": record.sequence,
        "node": record.node,
        "model": finding.model,
        "latency_tier": record.latency_tier,
        "result_class": figures.words(ResultClass, record.result_class).replace(" ", "_"),
        "standing": finding.standing,
        "as_of": finding.as_of.isoformat(timespec="seconds"),
        "expires_at": record.expires_at.ToJsonString(),
        "certified_context": finding.certified_context,
        "provisional_context": finding.provisional_context,
        "fits_context": figures.fits_tokens(record),
    }
    for tier in record.tiers:
        bound = physics.decode_bound(record.cell, tier.tokens)
        for name in figures.TURNS:
            turns = getattr(tier, name)
            row: dict[str, str | float | None] = {**whole, "tier_tokens": tier.tokens, "turns": name}
            row["verdict"] = figures.words(pb.Verdict, turns.verdict or tier.verdict).replace(" ", "_")
            row["failed_gates"] = " ".join(figures.failed_gates(tier, name))
            row |= {"confirmed": int(turns.confirmed), "hits": turns.hits, "misses": turns.misses}
            for metric in figures.METRICS:
                spread = metric.spread(tier, name)
                row |= {f"{metric.field}_{each}": measured(spread, each) for each in ("p50", "p90", "p95")}
                row |= {f"{metric.field}_{each}": getattr(spread, each) for each in ("count", "lower_bounds")}
                row[f"{metric.field}_budget"] = metric.budget_ms(record.profile, name)
            row["decode_bound_ms_per_token"] = bound.ms_per_token if bound else None
            same = [
                r for r in record.reuse_slope if r.tier_tokens == tier.tokens and figures.turn_name(r).startswith(name)
            ]
            for each in ("reused_tokens", "prefilled_tokens", "prefill_ms", "decode_ms"):
                row[each] = measured(same[-1], each) if same else None
            score = tier.quality.total
            yield row | {"probe_hits": score.hits if score.count else None, "probe_count": score.count}


def json_fields(finding: RecordView) -> dict[str, object]:
    return {
        "as_of": finding.as_of.isoformat(timespec="seconds"),
        "standing": finding.standing,
        "verdict": finding.verdict,
        "certificate": json.loads(to_json(finding.certificate())),
    }


def as_json(finding: RecordView) -> str:
    return json.dumps(json_fields(finding), indent=2) + "\n"


def comparison_as_html(comparison: Comparison) -> str:
    return environment().get_template("comparison.html").render(comparison=comparison)


def comparison_as_json(comparison: Comparison) -> str:
    medians = [
        {
            "tier_tokens": each.tier_tokens,
            "turns": each.turns,
            "figure": each.metric.field,
            "a": each.a and vars(each.a) | {"count": each.counts[0]},
            "b": each.b and vars(each.b) | {"count": each.counts[1]},
            "ratio": each.ratio,
        }
        for each in comparison.differences
    ]
    fields = {
        "comparable": not comparison.obstacles,
        "verdict": comparison.verdict,
        "reasons": comparison.obstacles,
        "caveats": comparison.caveats,
        "changed_facts": {name: {"a": a, "b": b} for name, a, b in comparison.changed_facts},
        "medians": medians,
    }
    return json.dumps(fields | {"a": json_fields(comparison.a), "b": json_fields(comparison.b)}, indent=2) + "\n"


# By file name suffix: the writer and the media type.
FORMATS = {
    "html": (as_html, "text/html"),
    "md": (as_markdown, "text/markdown"),
    "csv": (as_csv, "text/csv"),
    "json": (as_json, "application/json"),
}
