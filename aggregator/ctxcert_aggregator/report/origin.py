"""The tables that say where a record came from: the cell's facts, and the evidence."""

from collections.abc import Iterable

from ctxcert.facts import FACTS, value_of
from ctxcert.text.times import format_moment
from ctxcert.text.units import format_bytes, format_tokens
from ctxcert.v1.cell_pb2 import ResultClass
from ctxcert.v1.fact_pb2 import Fact, FactSource
from ctxcert.v1.policy_pb2 import Level
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.report.figures import ABSENT, span, words
from ctxcert_aggregator.report.table import Table, text_columns
from ctxcert_aggregator.report.view import RecordView


def in_fact_order(names: Iterable[str]) -> list[str]:
    """Return the names of facts in their usual order. Those of a newer release follow by alphabet."""
    present = set(names)
    known = [name for name in FACTS if name in present]
    return known + sorted(present - FACTS.keys())


def fact_text(name: str, fact: Fact) -> str:
    if fact.HasField("text"):
        return fact.text
    if name.endswith("_bytes"):
        return format_bytes(fact.number)
    return str(value_of(fact))


def facts(view: RecordView) -> Table:
    cell = view.record.cell
    rows = []
    for name in in_fact_order(cell.facts):
        fact = cell.facts[name]
        rows.append((name, fact_text(name, fact), words(FactSource, fact.source)))
    unknown = ", ".join(cell.unknown_facts)
    note = f"Unknown: {unknown}." if unknown else ""
    return Table("Facts", text_columns("Fact", "Value", "Source"), rows, note)


def provenance(view: RecordView) -> Table:
    record = view.record
    source = record.provenance
    period = ABSENT
    if source.measured_from.seconds:
        period = f"{format_moment(source.measured_from)} to {format_moment(source.measured_until)}"
    rows = [
        ("Cell", record.cell.id),
        ("Hardware class", view.hardware_class or ABSENT),
        ("Result class", words(ResultClass, record.result_class)),
        ("Level", words(Level, record.level)),
        ("Workload", _workload(record)),
        ("Measured", period),
        ("Evidence", f"{len(source.sample_ids)} samples in {len(source.run_ids)} runs"),
        ("Turns set aside", str(sum(tier.set_aside for tier in record.tiers))),
        ("Errors", _errors(record)),
        ("Model load", span(record.load_ms)),
        ("Issued by", f"ctxcert {source.ctxcert_version}, judge version {source.judge_version}"),
        ("Runs", " ".join(source.run_ids) or ABSENT),
    ]
    return Table("Provenance", text_columns("Item", "Value"), rows)


def _workload(record: Record) -> str:
    workload = record.profile.workload
    return (
        f"{workload.suffix_tokens} new and {workload.output_tokens} output tokens a turn, "
        f"{workload.history_turns} history turns, seed {workload.seed}, concurrency {record.concurrency}"
    )


def _errors(record: Record) -> str:
    errors = []
    for tier in record.tiers:
        for kind, count in sorted(tier.errors.items()):
            errors.append(f"{count} {kind} at {format_tokens(tier.tokens)}")
    return ", ".join(errors) or "none"
