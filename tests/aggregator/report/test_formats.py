"""What each format says of a record, and above all what it must not say."""

import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from ctxcert.text.printable import printable
from ctxcert.v1 import certificate_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.report import charts, formats, tables
from ctxcert_aggregator.report.figures import ABSENT, METRICS
from ctxcert_aggregator.report.text import spreadsheet_text
from ctxcert_cli.terminal.record import print_record
from tests.support import simulator
from tests.support.simulated_records import HOSTILE, finding, hostile_record, record


def rows_of(view):
    return list(csv.DictReader(io.StringIO(formats.as_csv(view))))


def test_a_valid_record_is_certified_in_every_format():
    view = finding()

    assert view.verdict == "Certified for 16k tokens of context, not 32k."
    assert re.fullmatch(
        r"32k failed: .* \(gates first_output, turn\)\. Cold first output .* more time\.", view.explanation
    )
    assert f"<h1>{view.verdict}</h1>" in formats.as_html(view)
    assert "| Certified | 16k |" in formats.as_markdown(view)
    assert {(row["standing"], row["certified_context"]) for row in rows_of(view)} == {("certified", "16384")}
    assert json.loads(formats.as_json(view))["certificate"]["certified_context"] == 16384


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
    view = finding(record(**how), status)

    for text in (formats.as_html(view), formats.as_markdown(view)):
        assert view.verdict in text
        assert not re.search(r"Certified\W+(for )?\d", re.sub(r"<[^>]*>", " ", text) + text)
    assert {(row["standing"], row["certified_context"]) for row in rows_of(view)} == {(standing, "0")}
    exported = json.loads(formats.as_json(view))
    assert (exported["standing"], exported["certificate"]["certified_context"]) == (standing, 0)


def test_a_cancelled_turn_is_a_lower_bound_and_its_missing_figure_is_no_zero():
    made = record(slowness=50)
    first_output, decode = (ElementTree.fromstring(charts.latency(made, metric, "cold")) for metric in METRICS[:2])
    row = rows_of(finding(made))[0]

    cancelled = ("4k", "cold", "2/2", "≥180 s", ABSENT, "≥180 s", ABSENT, ABSENT, "fail: first_output, turn")
    assert cancelled in tables.latency(finding(made)).rows
    assert len(first_output.findall(".//*[@class='whisker bound']")) == 1
    assert decode.findall(".//*[@class='point']") == []
    assert "4k:  no data. 8k:  not run." in decode.get("aria-label")
    assert (row["first_output_ms_lower_bounds"], row["decode_ms_per_token_p50"]) == ("2", "")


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


def test_a_kind_of_turn_from_a_newer_release_lends_its_figures_to_no_other_row():
    made = record()
    before = rows_of(finding(made))
    made.reuse_slope.add(tier_tokens=4096, kind=99, reused_tokens=7)

    assert [row["reused_tokens"] for row in rows_of(finding(made))] == [row["reused_tokens"] for row in before]
