"""The tables of what was measured. HTML and Markdown show the same ones."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ctxcert.messages import measured
from ctxcert.text.units import format_bytes, format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.report import figures
from ctxcert_aggregator.report.figures import ABSENT, METRICS, count, score, shown, shown_field
from ctxcert_aggregator.report.rows import GateRow, TierRow
from ctxcert_aggregator.report.table import Row, Stressed, Table, figure_columns, text_columns
from ctxcert_aggregator.report.view import PROVISIONAL, UNCHECKED, RecordView


class _ReuseColumn(NamedTuple):
    field: str
    heading: str
    format_value: Callable[[float], str]
    hide_if_empty: bool = False  # for a figure that only a few backends give, or that older records lack


_REUSE_COLUMNS = (
    _ReuseColumn("prompt_tokens", "Prompt", count, hide_if_empty=True),
    _ReuseColumn("completion_tokens", "Completion", count, hide_if_empty=True),
    _ReuseColumn("stable_tokens", "Stable", count),
    _ReuseColumn("suffix_tokens", "Suffix", count),
    _ReuseColumn("reused_tokens", "Reused", count),
    _ReuseColumn("prefilled_tokens", "Recomputed", count),
    _ReuseColumn("recomputed_history_tokens", "Of that, history", count),
    _ReuseColumn("dropped_tokens", "Evicted", count, hide_if_empty=True),
    _ReuseColumn("routing_tokens", "Routing prompt", count, hide_if_empty=True),
    _ReuseColumn("routing_reused_tokens", "Of that, reused", count, hide_if_empty=True),
    _ReuseColumn("routing_ms", "Routing", format_ms, hide_if_empty=True),
    _ReuseColumn("first_output_ms", "First output", format_ms, hide_if_empty=True),
    _ReuseColumn("prefill_ms", "Prefill", format_ms),
    _ReuseColumn("ensure_prefix_ms", "EnsurePrefix", format_ms, hide_if_empty=True),
    _ReuseColumn("prefill_suffix_ms", "PrefillSuffix", format_ms, hide_if_empty=True),
    _ReuseColumn("decode_ms", "Decode", format_ms),
    _ReuseColumn("turn_ms", "Turn time", format_ms),
)
_GROWTH_RATIOS = [field.name for field in pb.Growth.DESCRIPTOR.fields if field.has_presence]
_GATE_COLUMNS = text_columns("Tier", "Gate", "Verdict", "Reason")


def contexts(view: RecordView) -> Table:
    texts = view.contexts
    rows = [
        ("Fits", texts["fits"], "Memory allows it. That says nothing of speed or answers."),
        ("Cold", texts["cold"], "Turns that read their whole prompt stay in budget."),
        ("Warm", texts["warm"], "Turns on a cached context reuse it and stay in budget."),
    ]
    if view.standing == PROVISIONAL:
        rows.append(("Provisional", format_tokens(view.claim), "The smaller of cold and warm, with reservations."))
    certified = "not checked" if view.standing == UNCHECKED else figures.context(view.certified_context)
    rows.append(("Certified", certified, "The smaller of cold and warm, if valid and without reservations."))
    columns = text_columns("Context") + figure_columns("Tokens") + text_columns("Meaning")
    return Table("Context", columns, rows)


def latency(view: RecordView) -> Table:
    rows: list[Row] = [("budget", row.turns, "", *row.limits, "", "", "") for row in view.budget_rows]
    rows += [_latency_row(row) for row in view.tier_rows]
    columns = text_columns("Tier", "Turns")
    columns += figure_columns("Missed", "First output", "Per token", "Turn", "Prompt", "Completion")
    columns += text_columns("Verdict")
    note = (
        f"Times are p50 to p95. {figures.AT_LEAST} marks a lower bound: late turns were cancelled."
        " Counts of misses decide, so a gate can fail while its p95 is within the budget."
        " Prompt and completion are medians, in tokens."
    )
    if any(times.HasField("p95_bound") for row in view.tier_rows for times in row.times):
        note += " In brackets is how high the true p95 may be. If that is over the budget, the tier is not certified."
    return Table("Latency by tier", columns, rows, note)


def _latency_row(row: TierRow) -> Row:
    verdict = Stressed(row.verdict_text) if row.verdict == pb.VERDICT_FAIL else row.verdict_text
    times = [_times(percentiles) for percentiles in row.times] or [ABSENT for _ in METRICS]
    tokens = [shown(row.prompt_tokens, count), shown(row.completion_tokens, count)]
    return (row.tier, row.turns or ABSENT, row.missed or ABSENT, *times, *tokens, verdict)


def _times(percentiles: pb.Percentiles) -> str:
    if percentiles.HasField("p95_bound"):
        return f"{figures.span(percentiles)} ({format_ms(percentiles.p95_bound)})"
    return figures.span(percentiles)


def growth(view: RecordView) -> Table:
    rows = []
    for step in view.record.growth_slope:
        name = f"{format_tokens(step.from_tokens)} to {format_tokens(step.to_tokens)}"
        ratios = [shown_field(step, field, _format_ratio) for field in _GROWTH_RATIOS]
        rows.append((name, *ratios))
    headings = [field.replace("_", " ").capitalize() for field in _GROWTH_RATIOS]
    columns = text_columns("Step") + figure_columns(*headings)
    return Table("Growth from tier to tier", columns, rows, "Ratios of medians.")


def _format_ratio(ratio: float) -> str:
    return f"\N{MULTIPLICATION SIGN}{ratio:.2f}"


def decode_bound(view: RecordView) -> Table:
    """Return the best time per token that the memory bandwidth allows, beside the one that was measured."""
    rows = []
    note = "Unknown: it takes the size of the weights and the memory bandwidth, and does not apply to an appliance."
    for tier in view.record.tiers:
        bound = physics.decode_bound(view.record.cell, tier.tokens)
        if not bound:
            continue
        turns = tier.warm if tier.warm.decode_ms_per_token.count else tier.cold
        median = figures.p50(turns.decode_ms_per_token)
        share = f"{bound.ms_per_token / median.value:.0%}" if median and median.value else ABSENT
        read = format_bytes(bound.bytes_per_token)
        best = format_ms(bound.ms_per_token)
        rows.append((format_tokens(tier.tokens), read, best, shown(median), share))
        note = f"Each token reads the weights and the KV cache once, at {bound.bandwidth_gb_s:.0f} GB/s at best."
        if bound.binding:
            note += " A tier fails without a run when that is over the budget."
        else:
            note += " Here that is only a guide, and fails no tier."
    columns = text_columns("Tier")
    columns += figure_columns("Read per token", "Best possible", "Measured p50", "Share of best speed")
    return Table("Decode bound", columns, rows, note)


def reuse(view: RecordView) -> Table:
    slope = view.record.reuse_slope
    wanted = []
    for column in _REUSE_COLUMNS:
        is_empty = all(measured(row, column.field) is None for row in slope)
        if not (is_empty and column.hide_if_empty):
            wanted.append(column)
    rows = []
    for row in slope:
        tier = format_tokens(row.tier_tokens)
        values = [shown_field(row, column.field, column.format_value) for column in wanted]
        rows.append((tier, figures.turn_name(row), str(row.count), figures.stable_context(row), *values))
    columns = text_columns("Tier", "Turn") + figure_columns("Count") + text_columns("Stable context")
    columns += figure_columns(*(column.heading for column in wanted))
    note = f"Medians; a time is the p50, as in the latency table. {ABSENT} is a figure that the backend does not give."
    return Table("Reuse and phase times", columns, rows, note)


def agent(view: RecordView) -> Table:
    """Return what the contenox agent costs at each tier. Another workload has no rows."""
    rows = []
    for tier in view.record.tiers:
        if not tier.HasField("agent"):
            continue
        found = tier.agent
        sizes = [count(found.fixed_tokens), count(found.tool_tokens), count(found.free_tokens)]
        routing = [shown_field(found, "routing_tokens", count), shown(figures.p50(found.routing_ms))]
        trials = score(found.tool_calls) if found.tool_calls.count else ABSENT
        faults = ", ".join(f"{name.replace('_', ' ')} {times}" for name, times in sorted(found.tool_faults.items()))
        rows.append((format_tokens(tier.tokens), *sizes, *routing, trials, faults or ABSENT))
    columns = text_columns("Tier")
    columns += figure_columns("Fixed", "Of that, tools", "Left for you", "Routing prompt", "Routing", "Right calls")
    columns += text_columns("Wrong calls")
    note = "Sizes are in tokens. The fixed part is in every request, and routing comes before each new one."
    return Table("The agent and its tools", columns, rows, note if rows else "")


def quality(view: RecordView) -> Table:
    title = "Quality by tier and depth"
    probed = _probed_contexts(view.record)
    if not probed:
        return Table(title, columns=(), rows=(), note="No probes were asked.")
    bands = max(len(probes.by_depth) for _, probes in probed)
    rows = []
    for name, probes in probed:
        by_depth = [_band_score(band) for band in probes.by_depth]
        padding = [ABSENT] * (bands - len(by_depth))
        rows.append((name, *by_depth, *padding, score(probes.total)))
    depths = [f"{100 * band / bands:.0f}\N{EN DASH}{100 * (band + 1) / bands:.0f}%" for band in range(bands)]
    note = "Planted facts found, by depth from the first line to the last."
    if view.short_context_scores:
        note += f" At short context: {view.short_context_scores}. A kind that fails there is left out."
    unscored = sum(probes.out_of_output for _, probes in probed)
    if unscored:
        note += f" Probes that ran out of output while the model was thinking are not scored: {unscored}."
    return Table(title, text_columns("Tier") + figure_columns(*depths, "All"), rows, note)


def _probed_contexts(record: pb.Record) -> list[tuple[str, pb.Quality]]:
    """Return the name and the results of each context at which a probe was asked."""
    results = [("short", record.short_context_quality)]
    results += [(format_tokens(tier.tokens), tier.quality) for tier in record.tiers]
    return [(name, probes) for name, probes in results if probes.total.count or probes.out_of_output]


def _band_score(band: pb.Score) -> str:
    """Return the score at one depth, stressed if most of its probes were answered wrongly."""
    if 2 * band.hits < band.count:
        return Stressed(score(band))
    return score(band)


def passed_gates(view: RecordView) -> Table:
    return Table("Gates", _GATE_COLUMNS, _gate_rows(row for row in view.gate_rows if row.verdict == pb.VERDICT_PASS))


def obstacles(view: RecordView) -> Table:
    """Return the gates that failed, stayed open, or kept a tier from being tried."""
    verdicts = (pb.VERDICT_FAIL, pb.VERDICT_INCONCLUSIVE)
    rows = _gate_rows(row for row in view.gate_rows if row.verdict in verdicts or row.was_not_tried)
    note = "" if rows else "No gate failed."
    return Table("Gates that did not pass", _GATE_COLUMNS, rows, note)


def _gate_rows(rows: Iterable[GateRow]) -> list[Row]:
    return [(row.tier, row.gate, row.verdict_text, row.sentence) for row in rows]
