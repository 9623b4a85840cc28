"""A record's charts."""

from collections.abc import Sequence

from markupsafe import Markup

from ctxcert.messages import measured
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.report import figures, svg, tables
from ctxcert_aggregator.report.figures import Figure, Metric, count, percentile, shown
from ctxcert_aggregator.report.svg import Bar, Column, Curves, Point, Series
from ctxcert_aggregator.report.view import PROVISIONAL, UNCHECKED, RecordView


def contexts(finding: RecordView) -> Markup:
    record = finding.record

    def bar(name: str, tokens: int, style: str, text: str = "") -> Bar:
        rungs = sum(tier.tokens <= tokens for tier in record.tiers)
        return Bar(name, text or figures.context(tokens), [(style, rungs)])

    rows = [
        bar("Fits", record.fits_context, "hollow", figures.fits(record)),
        bar("Cold", record.cold_context, "light"),
        bar("Warm", record.warm_context, "light"),
    ]
    if finding.standing == PROVISIONAL:
        rows.append(bar("Provisional", finding.claim, "hatched"))
    instead = "not checked" if finding.standing == UNCHECKED else f"none: {finding.standing}" * finding.has_ended
    rows.append(bar("Certified", finding.certified_context, "solid", instead))
    description = "Context in tokens. " + " ".join(f"{row.name}: {row.text}." for row in rows)
    return svg.bars(description, rows, [format_tokens(tier.tokens) for tier in record.tiers], left=80, right=56)


def point(name: str, spread: pb.Percentiles) -> Point | None:
    middle, high = percentile(spread, "p50"), percentile(spread, "p95")
    return Point(middle, high, f"{name}: p50 {middle}, p95 {high}, count {spread.count}") if middle and high else None


def has_curves(record: pb.Record) -> bool:
    """The decode bound is one too, where it failed a tier without a run."""
    timed = (
        metric.spread(t, turns).count for t in record.tiers for turns in figures.TURNS for metric in figures.METRICS
    )
    return any(timed) or any("decode_bound" in tier.failed_gates for tier in record.tiers)


def latency(record: pb.Record, metric: Metric, climb: str) -> Markup:
    kinds = {"first": climb} | ({"second": "history"} if climb == "warm" else {})
    series = [
        Series(style, [point(f"{format_tokens(t.tokens)} {turns}", metric.spread(t, turns)) for t in record.tiers])
        for style, turns in kinds.items()
    ]
    gates = {metric.gate, "decode_bound"} if metric.gate == "decode" else {metric.gate}
    columns = []
    for index, tier in enumerate(record.tiers):
        failed = bool(gates & set(figures.failed_gates(tier, climb)))
        absent = "not run" if getattr(tier, climb).verdict == pb.VERDICT_NOT_RUN else "no data"
        note = "failed" if failed else "" if any(each.points[index] for each in series) else absent
        columns.append(Column(format_tokens(tier.tokens), note, failed))
    budget = metric.budget_ms(record.profile, climb)
    description = f"{climb.capitalize()} {metric.title} by tier, against a budget of {format_ms(budget)}. " + " ".join(
        f"{column.name}: {tables.span(metric.spread(tier, climb)) if first else ''} {column.note}".strip() + "."
        for tier, column, first in zip(record.tiers, columns, series[0].points, strict=True)
    )
    floor = _floor(record, budget) if metric.gate == "decode" else []
    return svg.curves(Curves(description, columns, series, format_ms, (budget, f"budget {format_ms(budget)}"), floor))


def _floor(record: pb.Record, budget_ms: float) -> list[float | None]:
    """Up to where it crosses the budget. The tiers beyond would squeeze the measured ones against the axis."""
    found: list[float | None] = []
    for tier in record.tiers:
        bound = physics.decode_bound(record.cell, tier.tokens)
        found.append(bound.ms_per_token if bound else None)
        if bound and bound.ms_per_token > budget_ms and not tier.cold.decode_ms_per_token.count:
            break
    return found


def quality(record: pb.Record) -> Markup:
    scored = [("short", record.short_context_quality.total, None)]
    columns, points = [], []
    for name, score, tier in [*scored, *((format_tokens(t.tokens), t.quality.total, t) for t in record.tiers)]:
        failed = tier is not None and "quality" in tier.failed_gates
        columns.append(Column(name, "failed" if failed else "" if score.count else "not run", failed))
        share = Figure(score.hits / score.count) if score.count else None
        points.append(Point(share, share, f"{name}: {figures.score(score)}") if share else None)
    limit = measured(record.short_context_quality, "limit")
    description = "Share of probes answered rightly. " + " ".join(f"{each.title}." for each in points if each)
    line = (limit, f"limit {limit:.0%}") if limit else None
    return svg.curves(Curves(description, columns, [Series("first", points)], "{:.0%}".format, line, top=1))


def telling_tiers(finding: RecordView) -> dict[str, list[pb.Reuse]]:
    """The reuse at the tier claimed, and at the one above, which is where it may have broken down."""
    rows = finding.record.reuse_slope
    tiers = sorted({row.tier_tokens for row in rows})
    chosen = [tokens for tokens in tiers if tokens >= finding.claim][: 2 if finding.claim else 1] or tiers[-1:]
    return {format_tokens(tokens): [row for row in rows if row.tier_tokens == tokens] for tokens in chosen}


def reuse(rows: Sequence[pb.Reuse]) -> Markup:
    def bar(row: pb.Reuse) -> Bar:
        reused, computed = measured(row, "reused_tokens"), measured(row, "prefilled_tokens")
        if reused is None or computed is None:
            return Bar(figures.turn_name(row), f"no counts; stable context {tables.stable_context(row)}")
        return Bar(
            figures.turn_name(row), f"{count(reused)} + {count(computed)}", [("light", reused), ("hatched", computed)]
        )

    return _bars("Prompt tokens reused + recomputed.", [bar(row) for row in rows], right=110)


def phases(rows: Sequence[pb.Reuse]) -> Markup:
    def bar(row: pb.Reuse) -> Bar:
        split, total = row.HasField("ensure_prefix_ms"), shown(measured(row, "turn_ms"), format_ms)
        if not (split or row.HasField("prefill_ms") or row.HasField("decode_ms")):
            return Bar(figures.turn_name(row), f"{total}; the backend gives no phases")
        parts = [("solid", row.ensure_prefix_ms), ("hatched", row.prefill_suffix_ms if split else row.prefill_ms)]
        parts.append(("light", row.decode_ms))
        parts.append(("hollow", row.turn_ms - sum(length for _, length in parts)))
        return Bar(figures.turn_name(row), total, parts)

    return _bars("Turn time, by phase.", [bar(row) for row in rows], right=70)


def _bars(title: str, rows: Sequence[Bar], right: int) -> Markup:
    return svg.bars(" ".join([title, *(f"{row.name}: {row.text}." for row in rows)]), rows, left=140, right=right)
