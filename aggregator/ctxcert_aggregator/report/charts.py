"""The charts of a record, and of a comparison."""

from collections.abc import Sequence

from markupsafe import Markup

from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.report import figures
from ctxcert_aggregator.report.bar_chart import Bar, Part, draw_bars
from ctxcert_aggregator.report.comparison import Comparison
from ctxcert_aggregator.report.figures import METRICS, TIME_PER_TOKEN, TIMED_TURNS, Figure, Metric, count
from ctxcert_aggregator.report.line_chart import SERIES_MARKS, ChartColumn, Limit, LineChart, Point, Series, draw_lines
from ctxcert_aggregator.report.view import PROVISIONAL, UNCHECKED, RecordView
from ctxcert_aggregator.report.waits import lines as wait_lines


def contexts(view: RecordView) -> Markup:
    """Draw what fits, against the cold, warm and certified contexts."""
    record = view.record

    def bar(name: str, text: str, tokens: int, style: str) -> Bar:
        tiers_reached = [tier for tier in record.tiers if tier.tokens <= tokens]
        return Bar(name, text, [Part(style, len(tiers_reached))])

    texts = view.contexts
    bars = [
        bar("Fits", texts["fits"], record.fits_context, "hollow"),
        bar("Cold", texts["cold"], record.cold_context, "light"),
        bar("Warm", texts["warm"], record.warm_context, "light"),
    ]
    if view.standing == PROVISIONAL:
        bars.append(bar("Provisional", figures.context(view.claim), view.claim, "hatched"))
    if view.standing == UNCHECKED:
        certified = "not checked"
    elif view.has_ended:
        certified = f"none: {view.standing}"
    else:
        certified = figures.context(view.certified_context)
    bars.append(bar("Certified", certified, view.certified_context, "solid"))
    ticks = [format_tokens(tier.tokens) for tier in record.tiers]
    return draw_bars("Context in tokens.", bars, ticks=ticks)


def has_curves(record: pb.Record) -> bool:
    """Return whether the latency charts would show anything: a timed turn, or a decode bound that failed a tier."""
    for tier in record.tiers:
        if "decode_bound" in tier.failed_gates:
            return True
        if any(metric.percentiles(tier, turns).count for turns in TIMED_TURNS for metric in METRICS):
            return True
    return False


def latency(record: pb.Record, metric: Metric, climb: str) -> Markup:
    """Draw one time of one climb by tier, against its budget."""
    series = [Series("first", _tier_points(record, metric, climb))]
    if climb == "warm":
        series.append(Series("second", _tier_points(record, metric, "history")))
    budget_ms = metric.budget_ms(record.profile, climb)
    sentences = [f"{climb.capitalize()} {metric.title} by tier, against a budget of {format_ms(budget_ms)}."]
    columns = []
    for index, tier in enumerate(record.tiers):
        has_point = any(each.points[index] for each in series)
        column = _latency_column(tier, metric, climb, has_point=has_point)
        columns.append(column)
        times = figures.span(metric.percentiles(tier, climb)) if series[0].points[index] else ""
        sentences.append(f"{column.name}: {times} {column.note}".strip() + ".")
    chart = LineChart(
        description=" ".join(sentences),
        columns=columns,
        series=series,
        format_value=format_ms,
        limit=_budget_line(budget_ms),
        floor=_decode_floor(record, budget_ms) if metric is TIME_PER_TOKEN else [],
    )
    return draw_lines(chart)


def _point(name: str, percentiles: pb.Percentiles) -> Point | None:
    middle = figures.p50(percentiles)
    high = figures.p95(percentiles)
    if middle is None or high is None:
        return None
    return Point(middle, high, title=f"{name}: p50 {middle}, p95 {high}, count {percentiles.count}")


def _tier_points(record: pb.Record, metric: Metric, turns: str) -> list[Point | None]:
    return [_point(f"{format_tokens(tier.tokens)} {turns}", metric.percentiles(tier, turns)) for tier in record.tiers]


def _budget_line(budget_ms: float) -> Limit:
    return Limit(budget_ms, f"budget {format_ms(budget_ms)}")


def _latency_column(tier: pb.TierResult, metric: Metric, climb: str, *, has_point: bool) -> ChartColumn:
    name = format_tokens(tier.tokens)
    gates = {metric.gate}
    if metric is TIME_PER_TOKEN:
        gates.add("decode_bound")
    if gates.intersection(figures.failed_gates(tier, climb)):
        return ChartColumn(name, "failed", failed=True)
    if has_point:
        return ChartColumn(name)
    if figures.latency_of(tier, climb).verdict == pb.VERDICT_NOT_RUN:
        return ChartColumn(name, "not run")
    return ChartColumn(name, "no data")


def _decode_floor(record: pb.Record, budget_ms: float) -> list[float | None]:
    """Return the decode bound by tier, up to where it crosses the budget.

    The tiers beyond that would squeeze the measured ones against the axis.
    """
    floor = []
    for tier in record.tiers:
        bound = physics.decode_bound(record.cell, tier.tokens)
        floor.append(bound.ms_per_token if bound else None)
        if bound and bound.ms_per_token > budget_ms and not tier.cold.decode_ms_per_token.count:
            break
    return floor


def compared_styles(comparison: Comparison) -> dict[str, str]:
    """Return the style of each comparable record's curves, by the record's name."""
    return dict(zip(comparison.comparable_sides, SERIES_MARKS, strict=False))


def compared_latency(comparison: Comparison, metric: Metric, climb: str) -> Markup:
    """Draw one time of one climb for each comparable record, with the budget if they all share it."""
    tiers = comparison.tiers
    series = []
    for index, (name, style) in enumerate(compared_styles(comparison).items()):
        results = [at_tier[index] for at_tier in tiers.values()]
        points = [
            _point(f"{name} at {format_tokens(each.tokens)}", metric.percentiles(each, climb)) for each in results
        ]
        series.append(Series(style, points))
    budgets = {metric.budget_ms(view.record.profile, climb) for view in comparison.comparable_sides.values()}
    chart = LineChart(
        description=f"{climb.capitalize()} {metric.title} by tier, for each record. The times table has the figures.",
        columns=[ChartColumn(format_tokens(tokens)) for tokens in tiers],
        series=series,
        format_value=format_ms,
        limit=_budget_line(budgets.pop()) if len(budgets) == 1 else None,
    )
    return draw_lines(chart)


def quality(record: pb.Record) -> Markup:
    """Draw the share of probes that were answered rightly, at short context and at each tier."""
    short = record.short_context_quality
    columns = [_quality_column("short", short.total, failed=False)]
    points = [_quality_point("short", short.total)]
    for tier in record.tiers:
        name = format_tokens(tier.tokens)
        columns.append(_quality_column(name, tier.quality.total, failed="quality" in tier.failed_gates))
        points.append(_quality_point(name, tier.quality.total))
    chart = LineChart(
        description="Share of probes answered correctly. " + " ".join(f"{point.title}." for point in points if point),
        columns=columns,
        series=[Series("first", points)],
        format_value="{:.0%}".format,
        limit=Limit(short.limit, f"limit {short.limit:.0%}") if short.limit else None,
        top=1,
    )
    return draw_lines(chart)


def _quality_column(name: str, probes: pb.Score, *, failed: bool) -> ChartColumn:
    if failed:
        return ChartColumn(name, "failed", failed=True)
    return ChartColumn(name) if probes.count else ChartColumn(name, "not run")


def _quality_point(name: str, probes: pb.Score) -> Point | None:
    if not probes.count:
        return None
    share = Figure(probes.hits / probes.count)
    return Point(middle=share, high=share, title=f"{name}: {figures.score(probes)}")


def reuse_near_claim(view: RecordView) -> dict[str, list[pb.Reuse]]:
    """Return the reuse rows by tier, at the tier claimed and at the one above, where reuse may have broken down.

    Without a claim that is the lowest tier. If no tier from the claim up has rows, it is the highest that has any.
    """
    slope = view.record.reuse_slope
    tiers = sorted({row.tier_tokens for row in slope})
    from_claim = [tokens for tokens in tiers if tokens >= view.claim]
    wanted = 2 if view.claim else 1
    chosen = from_claim[:wanted] or tiers[-1:]
    by_tier = {}
    for tokens in chosen:
        by_tier[format_tokens(tokens)] = [row for row in slope if row.tier_tokens == tokens]
    return by_tier


def reuse(rows: Sequence[pb.Reuse]) -> Markup:
    """Draw the prompt tokens that each kind of turn reused and recomputed."""
    return draw_bars("Prompt tokens reused + recomputed.", [_reuse_bar(row) for row in rows])


def _reuse_bar(row: pb.Reuse) -> Bar:
    name = figures.turn_name(row)
    if not (row.HasField("reused_tokens") and row.HasField("prefilled_tokens")):
        return Bar(name, f"no counts; stable context {figures.stable_context(row)}")
    parts = [Part("light", row.reused_tokens), Part("hatched", row.prefilled_tokens)]
    return Bar(name, f"{count(row.reused_tokens)} + {count(row.prefilled_tokens)}", parts)


def phases(rows: Sequence[pb.Reuse]) -> Markup:
    """Draw where the time of each kind of turn went."""
    return draw_bars("Turn time, by phase.", [_phases_bar(row) for row in rows])


def _phases_bar(row: pb.Reuse) -> Bar:
    name = figures.turn_name(row)
    total = figures.shown_field(row, "turn_ms", format_ms)
    if row.HasField("ensure_prefix_ms"):
        parts = [Part("solid", row.ensure_prefix_ms), Part("hatched", row.prefill_suffix_ms)]
    elif row.HasField("prefill_ms") or row.HasField("decode_ms"):
        parts = [Part("hatched", row.prefill_ms)]
    else:
        return Bar(name, f"{total}; the backend gives no phases")
    parts.append(Part("light", row.decode_ms))
    rest_ms = row.turn_ms - sum(part.length for part in parts)
    parts.append(Part("hollow", rest_ms))
    return Bar(name, total, parts)


def first_outputs(view: RecordView) -> Markup:
    """Draw first output for each size of new text, with the turn after the pause in a column of its own."""
    waits = view.record.waits
    columns = []
    curve: list[Point | None] = []
    for wait in waits.new_text:
        size = format_tokens(wait.new_tokens)
        columns.append(ChartColumn(size))
        curve.append(_wait_point(f"{size} new tokens", wait))
    series = [Series("first", curve)]
    if waits.HasField("after_pause"):
        columns.append(ChartColumn("pause"))
        series.append(Series("second", [*(None for _ in curve), _wait_point("after the pause", waits.after_pause)]))
        curve.append(None)
    description = " ".join(wait_lines(view))
    return draw_lines(LineChart(description=description, columns=columns, series=series, format_value=format_ms))


def _wait_point(name: str, wait: pb.Wait) -> Point:
    time = Figure(wait.first_output_ms)
    return Point(middle=time, high=time, title=f"{name}: {time}")
