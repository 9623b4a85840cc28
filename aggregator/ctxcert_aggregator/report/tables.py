"""A record's tables as plain text. HTML and Markdown show the same ones."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from ctxcert.facts import FACTS, value_of
from ctxcert.messages import measured
from ctxcert.text.times import format_moment
from ctxcert.text.units import format_bytes, format_ms, format_tokens
from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1.cell_pb2 import ResultClass
from ctxcert.v1.fact_pb2 import Fact, FactSource
from ctxcert.v1.policy_pb2 import Level
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.report import figures
from ctxcert_aggregator.report.figures import ABSENT, METRICS, TURNS, count, percentile, score, shown, words
from ctxcert_aggregator.report.view import PROVISIONAL, UNCHECKED, RecordView

Row = Sequence[str]

_REUSE = {
    "stable_tokens": "Stable",
    "suffix_tokens": "Suffix",
    "reused_tokens": "Reused",
    "prefilled_tokens": "Recomputed",
    "recomputed_history_tokens": "Of that, history",
    "dropped_tokens": "Evicted",
    "prefill_ms": "Prefill",
    "ensure_prefix_ms": "EnsurePrefix",
    "prefill_suffix_ms": "PrefillSuffix",
    "decode_ms": "Decode",
    "turn_ms": "Turn time",
}
_OF_FEW_BACKENDS = ("dropped_tokens", "ensure_prefix_ms", "prefill_suffix_ms")


@dataclass(frozen=True)
class Table:
    title: str
    headings: Row  # one that starts with ">" is a column of figures
    rows: Sequence[Row]
    note: str = ""
    stressed: Container[str] = ()  # values that should catch the eye

    @property
    def columns(self) -> list[tuple[str, bool]]:
        return [(heading.removeprefix(">"), heading.startswith(">")) for heading in self.headings]


def contexts(finding: RecordView) -> Table:
    record = finding.record
    rows = [
        ("Fits", figures.fits(record), "Memory allows it. That says nothing of speed or answers."),
        ("Cold", figures.context(record.cold_context), "Turns that read their whole prompt stay in budget."),
        ("Warm", figures.context(record.warm_context), "Turns on a cached context reuse it and stay in budget."),
    ]
    if finding.standing == PROVISIONAL:
        rows.append(("Provisional", format_tokens(finding.claim), "The smaller of cold and warm, with reservations."))
    certified = "not checked" if finding.standing == UNCHECKED else figures.context(finding.certified_context)
    meaning = "The smaller of cold and warm, if valid and without reservations."
    return Table("Context", ("Context", ">Tokens", "Meaning"), [*rows, ("Certified", certified, meaning)])


def latency(record: pb.Record) -> Table:
    rows: list[Row] = [
        ("budget", turns, "", *(format_ms(each.budget_ms(record.profile, turns)) for each in METRICS), "")
        for turns in TURNS[:2]
    ]
    for tier in record.tiers:
        name, own = format_tokens(tier.tokens), list(_latency_rows(tier))
        verdict = figures.verdict_words(tier.verdict, False, list(tier.failed_gates))
        rows += [(name, *row) for row in own] or [(name, *[ABSENT] * 5, verdict)]
    headings = ("Tier", "Turns", ">Missed", ">First output", ">Per token", ">Turn", "Verdict")
    note = f"Times are p50 to p95. {figures.AT_LEAST} marks a lower bound: late turns were cancelled."
    note += " Counts of misses decide, so a gate can fail while its p95 is within the budget."
    return Table("Latency by tier", headings, rows, note, {row[-1] for row in rows if row[-1].startswith("fail")})


def _latency_rows(tier: pb.TierResult) -> Iterator[Row]:
    for name in TURNS:
        turns = getattr(tier, name)
        if total := turns.hits + turns.misses:
            verdict = figures.verdict_words(turns.verdict, turns.confirmed, figures.failed_gates(tier, name))
            spans = (span(metric.spread(tier, name)) for metric in METRICS)
            yield name, f"{turns.misses}/{total}", *spans, verdict * (name != "history")


def span(spread: pb.Percentiles) -> str:
    return " to ".join(dict.fromkeys(shown(percentile(spread, name)) for name in ("p50", "p95")))


def growth(record: pb.Record) -> Table:
    names = ("cold_first_output", "cold_turn", "warm_first_output", "warm_decode", "warm_turn", "quality")
    rows = [
        (
            f"{format_tokens(step.from_tokens)} to {format_tokens(step.to_tokens)}",
            *(shown(measured(step, name), "\N{MULTIPLICATION SIGN}{:.2f}".format) for name in names),
        )
        for step in record.growth_slope
    ]
    headings = ("Step", *(">" + name.replace("_", " ").capitalize() for name in names))
    return Table("Growth from tier to tier", headings, rows, "Ratios of medians.")


def decode_bound(record: pb.Record) -> Table:
    rows: list[Row] = []
    note = "Unknown: it takes the size of the weights and the memory bandwidth, and does not apply to an appliance."
    for tier in record.tiers:
        if bound := physics.decode_bound(record.cell, tier.tokens):
            turns = "warm" if tier.warm.decode_ms_per_token.count else "cold"
            median = percentile(getattr(tier, turns).decode_ms_per_token, "p50")
            reached = f"{bound.ms_per_token / median.value:.0%}" if median and median.value else ABSENT
            size, best = format_bytes(bound.bytes_per_token), format_ms(bound.ms_per_token)
            rows.append((format_tokens(tier.tokens), size, best, shown(median), reached))
            firmness = "A tier fails without a run when that is over the budget"
            note = (
                f"Each token reads the weights and the KV cache once, at {bound.bandwidth_gb_s:.0f} GB/s at best. "
                f"{firmness if bound.binding else 'Here that is only a guide, and fails no tier'}."
            )
    headings = ("Tier", ">Read per token", ">Best possible", ">Measured p50", ">Share of best speed")
    return Table("Decode bound", headings, rows, note)


def reuse(record: pb.Record) -> Table:
    columns = [
        (title, name, format_ms if name.endswith("_ms") else count)
        for name, title in _REUSE.items()
        if name not in _OF_FEW_BACKENDS or any(measured(row, name) is not None for row in record.reuse_slope)
    ]
    rows = [
        (
            *(format_tokens(row.tier_tokens), figures.turn_name(row), str(row.count), stable_context(row)),
            *(shown(measured(row, name), form) for _, name, form in columns),
        )
        for row in record.reuse_slope
    ]
    headings = ("Tier", "Turn", ">Count", "Stable context", *(">" + title for title, _, _ in columns))
    return Table(
        "Reuse and phase times", headings, rows, f"Medians. {ABSENT} is a figure that the backend does not give."
    )


def stable_context(row: pb.Reuse) -> str:
    if not row.HasField("stable_reused"):
        return "unknown"
    return ("reused" if row.stable_reused else "recomputed") + ", by timing" * row.inferred_from_timing


def probed(record: pb.Record) -> list[tuple[str, pb.Quality]]:
    found = [("short", record.short_context_quality), *((format_tokens(t.tokens), t.quality) for t in record.tiers)]
    return [(name, quality) for name, quality in found if quality.total.count or quality.out_of_output]


def quality(record: pb.Record) -> Table:
    found = probed(record)
    bands = max((len(each.by_depth) for _, each in found), default=0)
    depths = [f">{100 * band / bands:.0f}\N{EN DASH}{100 * (band + 1) / bands:.0f}%" for band in range(bands)]
    rows = [
        (name, *map(score, each.by_depth), *[ABSENT] * (bands - len(each.by_depth)), score(each.total))
        for name, each in found
    ]
    if not rows:
        return Table("Quality by tier and depth", (), (), "No probes were asked.")
    kinds = ", ".join(f"{kind} {score(each)}" for kind, each in sorted(record.short_context_quality.by_kind.items()))
    note = "Planted facts found, by depth from the first line to the last."
    note += f" At short context: {kinds}. A kind that fails there is left out." * bool(kinds)
    if unscored := sum(each.out_of_output for _, each in found):
        note += f" Probes that ran out of output while the model was thinking are not scored: {unscored}."
    weak = {score(band) for _, each in found for band in each.by_depth if 2 * band.hits < band.count}
    return Table("Quality by tier and depth", ("Tier", *depths, ">All"), rows, note, weak)


def gates(record: pb.Record, *verdicts: pb.Verdict.ValueType) -> Table:
    rows = [
        (format_tokens(tier.tokens), gate.gate, words(pb.Verdict, gate.verdict), gate.sentence)
        for tier in record.tiers
        for gate in tier.gates
        if gate.verdict in verdicts
    ]
    return Table("Gates", ("Tier", "Gate", "Verdict", "Reason"), rows)


def obstacles(record: pb.Record) -> Table:
    found = gates(record, pb.VERDICT_FAIL, pb.VERDICT_INCONCLUSIVE)
    return Table("Gates that did not pass", found.headings, found.rows, "" if found.rows else "No gate failed.")


def fact_text(name: str, fact: Fact) -> str:
    if fact.HasField("text"):
        return fact.text
    return format_bytes(fact.number) if name.endswith("_bytes") else str(value_of(fact))


def facts(record: pb.Record) -> Table:
    known = record.cell.facts
    names = [name for name in dict.fromkeys([*FACTS, *sorted(known)]) if name in known]
    rows = [(name, fact_text(name, known[name]), words(FactSource, known[name].source)) for name in names]
    unknown = ", ".join(record.cell.unknown_facts)
    return Table("Facts", ("Fact", "Value", "Source"), rows, f"Unknown: {unknown}." * bool(unknown))


def provenance(record: pb.Record) -> Table:
    source, work = record.provenance, record.profile.workload
    period = f"{format_moment(source.measured_from)} to {format_moment(source.measured_until)}"
    errors = [f"{n} {kind} at {format_tokens(t.tokens)}" for t in record.tiers for kind, n in sorted(t.errors.items())]
    rows = {
        "Cell": record.cell.id,
        "Hardware class": ", ".join(filter(None, (record.hardware_class, record.cell_reading))) or ABSENT,
        "Result class": words(ResultClass, record.result_class),
        "Level": words(Level, record.level),
        "Workload": f"{work.suffix_tokens} new and {work.output_tokens} output tokens a turn, "
        f"{work.history_turns} history turns, seed {work.seed}, concurrency {record.concurrency}",
        "Measured": period if source.measured_from.seconds else ABSENT,
        "Evidence": f"{len(source.sample_ids)} samples in {len(source.run_ids)} runs",
        "Turns set aside": str(sum(tier.set_aside for tier in record.tiers)),
        "Errors": ", ".join(errors) or "none",
        "Model load": span(record.load_ms),
        "Issued by": f"ctxcert {source.ctxcert_version}, judge version {source.judge_version}",
        "Runs": " ".join(source.run_ids) or ABSENT,
    }
    return Table("Provenance", ("Item", "Value"), list(rows.items()))
