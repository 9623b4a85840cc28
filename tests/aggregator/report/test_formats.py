"""What each format says of a record, and above all what it must not say."""

import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from ctxcert.v1 import certificate_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert.v1.record_pb2 import Percentiles, Reuse
from ctxcert.v1.sample_pb2 import TURN_KIND_COLD
from ctxcert_aggregator.report import charts, formats, tables
from ctxcert_aggregator.report.figures import ABSENT, METRICS
from ctxcert_aggregator.report.text import markdown_text, printable, spreadsheet_text
from ctxcert_cli.terminal.record import print_record
from tests.support import simulator
from tests.support.simulated_records import HOSTILE, finding, hostile_record, record


def rows_of(found):
    return list(csv.DictReader(io.StringIO(formats.as_csv(found))))


def test_a_valid_record_is_certified_in_every_format():
    found = finding()

    assert found.verdict == "Certified for 16k tokens of context, not 32k."
    assert re.fullmatch(r"32k failed first_output, turn\. Cold first output .* looser profile\.", found.explanation)
    assert f"<h1>{found.verdict}</h1>" in formats.as_html(found)
    assert "| Certified | 16k |" in formats.as_markdown(found)
    assert {(row["standing"], row["certified_context"]) for row in rows_of(found)} == {("certified", "16384")}
    assert json.loads(formats.as_json(found))["certificate"]["certified_context"] == 16384


@pytest.mark.parametrize(
    ("standing", "status", "how"),
    [
        ("stale", pb.STATUS_STALE, {}),
        ("revoked", pb.STATUS_REVOKED, {}),
        ("superseded", pb.STATUS_SUPERSEDED, {}),
        ("expired", pb.STATUS_VALID, {"age_days": 30.01}),
        ("expired", pb.STATUS_UNSPECIFIED, {"age_days": 30.01}),
        ("unchecked", pb.STATUS_UNSPECIFIED, {}),
        ("provisional", pb.STATUS_VALID, {"level": LEVEL_QUICK}),
        ("ended", 99, {}),
    ],
)
def test_no_format_calls_any_other_figure_certified(standing, status, how):
    found = finding(record(**how), status)

    for text in (formats.as_html(found), formats.as_markdown(found)):
        assert found.verdict in text
        assert not re.search(r"Certified\W+(for )?\d", re.sub(r"<[^>]*>", " ", text) + text)
    assert {(row["standing"], row["certified_context"]) for row in rows_of(found)} == {(standing, "0")}
    exported = json.loads(formats.as_json(found))
    assert (exported["standing"], exported["certificate"]["certified_context"]) == (standing, 0)


def test_a_cancelled_turn_is_a_lower_bound_and_its_missing_figure_is_no_zero():
    made = record(slowness=50)
    first_output, decode = (ElementTree.fromstring(charts.latency(made, metric, "cold")) for metric in METRICS[:2])
    row = rows_of(finding(made))[0]

    assert ("4k", "cold", "2/2", "≥180 s", ABSENT, "≥180 s", "fail: first_output, turn") in tables.latency(made).rows
    assert len(first_output.findall(".//*[@class='whisker bound']")) == 1
    assert decode.findall(".//*[@class='point']") == []
    assert "4k:  no data. 8k:  not run." in decode.get("aria-label")
    assert (row["first_output_ms_lower_bounds"], row["decode_ms_per_token_p50"]) == ("2", "")


@pytest.mark.parametrize(("cancelled", "text"), [(0, "1 s to 2 s"), (1, "1 s to ≥2 s"), (2, "≥1 s to ≥2 s")])
def test_the_median_is_exact_while_most_turns_finished(cancelled, text):
    assert tables.span(Percentiles(p50=1000, p95=2000, count=3, lower_bounds=cancelled)) == text


def test_a_backend_without_counters_gets_words_and_not_an_empty_bar():
    made = record()
    for row in made.reuse_slope:
        row.ClearField("reused_tokens")
        row.inferred_from_timing = True

    chart = ElementTree.fromstring(charts.reuse(charts.telling_tiers(finding(made))["16k"]))

    assert chart.findall("rect") == []
    assert "warm: no counts; stable context reused, by timing." in chart.get("aria-label")


def test_phases_that_were_not_measured_are_not_drawn_as_nothing():
    chart = ElementTree.fromstring(charts.phases([Reuse(kind=TURN_KIND_COLD, turn_ms=6000)]))

    assert chart.findall("rect") == []
    assert "cold: 6 s; the backend gives no phases." in chart.get("aria-label")


def test_modelds_two_prefill_phases_are_shown_apart():
    made = record()
    for row in made.reuse_slope:
        row.ensure_prefix_ms, row.prefill_suffix_ms = 0.75 * row.prefill_ms, 0.25 * row.prefill_ms

    prefix, suffix, *_ = ElementTree.fromstring(charts.phases(made.reuse_slope[:1])).findall("rect")

    assert float(prefix.get("width")) == pytest.approx(3 * float(suffix.get("width")), rel=0.01)
    assert "EnsurePrefix" in formats.as_markdown(finding(made))
    assert "EnsurePrefix" not in formats.as_markdown(finding())


def test_a_record_without_one_turn_can_be_shown():
    made = simulator.certify(simulator.Model(), simulator.agentic(), cell=simulator.known_cell(window_tokens="512"))

    for write, _ in formats.FORMATS.values():
        assert "clamp" in write(finding(made))
    assert tables.contexts(finding(made)).rows[0][:2] == ("Fits", "unknown")
    assert rows_of(finding(made))[0]["fits_context"] == ""
    assert "Cold first output" not in formats.as_html(finding(made))


def test_hostile_text_stays_text_in_markdown():
    text = formats.as_markdown(finding(hostile_record()))
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [part for block in blocks for part in block.children or []]

    assert {part.type for part in inline} == {"text"}
    assert {block.type.partition("_")[0] for block in blocks} == {
        "heading",
        "paragraph",
        "inline",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert sum(part.content == printable(HOSTILE) for part in inline) >= 8  # whole, each in a cell of its own


@pytest.mark.parametrize("text", ["# a", "- a", "1. a", "> a", "_a_", "~~a~~", "&lt;", "a\\", "![a](b)", "<b>", "+ a"])
def test_markdown_shows_what_was_written(text):
    _, inline, _ = MarkdownIt("commonmark").enable("strikethrough").parse(markdown_text(text))

    assert [(part.type, part.content) for part in inline.children] == [("text", text)]


def test_hostile_text_is_no_formula_in_csv():
    rows = rows_of(finding(hostile_record()))

    assert len(rows) == 18
    assert rows[0]["model"].startswith("'=cmd|")
    assert [value for row in rows for value in row.values() if re.search(r"(^|;)\s*[-=+@]", value)] == []
    assert [spreadsheet_text(text)[0] for text in ("+1", "-1", "@a", "\t=1", " =1", "\uff1d1", "a-b")] == [*"''''''a"]


def test_hostile_text_cannot_steer_a_terminal_or_forge_a_line(capsys):
    print_record(hostile_record())
    texts = [capsys.readouterr().out, *(write(finding(hostile_record())) for write, _ in formats.FORMATS.values())]

    for text in texts:
        assert "<script>window" in text or "&lt;script&gt;window" in text
        assert not re.search(r"[\x1b\x9b\x07\u202e]|^Certified: 999k", text, re.M)
