"""The terminal shows a record as the reports do."""

import html
import re
import subprocess
import sys

import pytest

from ctxcert.v1 import record_pb2 as pb
from ctxcert.v1.sample_pb2 import TURN_KIND_NEW_SESSION
from ctxcert_aggregator.report import formats
from ctxcert_aggregator.report.comparison import Comparison
from ctxcert_aggregator.report.figures import ABSENT, AT_LEAST
from ctxcert_cli.terminal.record import print_record
from tests.support import simulator
from tests.support.simulated_records import finding, record


def without_a_turn():
    return simulator.certify(simulator.Model(), simulator.agentic(), cell=simulator.known_cell(window_tokens="512"))


def from_a_newer_release():
    """Return a record with a gate, a kind of turn, a caller and a verdict that have no name in this release."""
    made = record()
    tier = made.tiers[3]
    tier.failed_gates.append("tool_calls")
    tier.gates.add(gate="tool_calls", verdict=pb.VERDICT_FAIL, sentence="Too few calls were right.", stops_cold=True)
    made.tiers[4].warm.verdict = 99
    made.reuse_slope.add(tier_tokens=16384, kind=99, count=1, turn_ms=4321)
    made.reuse_slope.add(tier_tokens=131072, kind=TURN_KIND_NEW_SESSION, caller=99, count=1, stable_reused=True)
    return made


RECORDS = {
    "certified": record,
    "cancelled turns": lambda: record(slowness=50),
    "no turn": without_a_turn,
    "newer release": from_a_newer_release,
}


@pytest.fixture
def printed(capsys):
    def show(made, **options):
        print_record(made, **options)
        return capsys.readouterr().out

    return show


def markdown_rows(text, title):
    table = text.partition(f"## {title}\n\n")[2].partition("\n\n")[0]
    return [[value.strip() for value in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def html_rows(text, title):
    table = text.partition(f'aria-label="{title}"')[2].partition("<tbody>")[2].partition("</tbody>")[0]
    rows = re.findall(r"<tr>(.*?)</tr>", table, re.S)
    return [[html.unescape(value) for value in re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row)] for row in rows]


def terminal_rows(text):
    """Return the values in each line of the table, without the empty ones and without the probes."""
    headings, _, body = re.split(r"(─+)", text.partition("Times are p95.")[0])
    probes = re.search(r" +Probes", headings.rstrip().splitlines()[-1])
    rows = []
    for line in body.splitlines():
        if line.strip():
            without_probes = f"{line[: probes.start()]}  {line[probes.end() :]}"
            rows.append(re.split(r" {2,}", without_probes.strip()))
    return rows


def as_in_the_terminal(rows):
    """Return a report's rows with only the p95, in ASCII, and with each tier named once."""
    expected = []
    previous_tier = None
    for tier, turns, missed, *times, _prompt, _completion, verdict in rows:
        values = [tier] if tier != previous_tier else []
        previous_tier = tier
        if turns != ABSENT:
            spans = [time.partition(" (")[0] for time in times]  # only reports have room for the p95's bound
            p95s = [span.split(" to ")[-1].replace(AT_LEAST, ">").replace(ABSENT, "-") for span in spans]
            values += [turns, missed, *p95s]
        expected.append([value for value in [*values, verdict] if value])
    return expected


@pytest.mark.parametrize("name", RECORDS)
def test_terminal_markdown_and_html_agree(printed, name):
    made = RECORDS[name]()
    terminal = printed(made)
    markdown = formats.as_markdown(finding(made))
    page = formats.as_html(finding(made))

    rows = markdown_rows(markdown, "Latency by tier")
    assert len(rows) >= 2 + len(made.tiers)
    assert html_rows(page, "Latency by tier") == rows
    assert terminal_rows(terminal) == as_in_the_terminal(rows)

    contexts = {row[0]: row[1] for row in markdown_rows(markdown, "Context")}
    assert dict(re.findall(r'<dt>(\w+)</dt><dd class="figure">([^<]*)', page.partition("<template>")[0])) == contexts
    assert "in memory {Fits}, cold turns {Cold}, warm turns {Warm}".format(**contexts) in terminal


def test_a_fit_that_nothing_showed_is_unknown_and_not_zero(printed):
    assert "\nLargest context: in memory unknown, cold turns none, warm turns none" in printed(without_a_turn())


def test_the_verdict_is_the_last_line(printed):
    made = record()
    made.reservations.add(code="quick", sentence="It was short.")

    reservation, verdict = printed(made).splitlines()[-2:]

    assert reservation == "Cannot be certified (reservation quick): It was short."
    assert verdict.startswith(
        "Certified for 16k tokens (profile agentic, one user). "
        "32k failed: answers started too late (gates first_output, turn). Cold first output was "
    )
    assert printed(made, has_ended=True).splitlines()[-1].startswith("When issued, it gave 16k tokens (profile ")


def test_release_0_2_0_can_still_cut_the_claim_off_the_stored_summary():
    made = record()

    assert made.summary.partition(f"({made.latency_tier}). ")[2].endswith(made.obstacle)


def test_what_a_newer_release_adds_is_shown_everywhere(printed):
    made = from_a_newer_release()
    view = finding(made)
    terminal = printed(made)

    for text in (terminal, formats.as_markdown(view), formats.as_html(view)):
        assert "fail: first_output, turn, tool_calls" in text
        assert "Too few calls were right." in text
    assert "first_output turn tool_calls" in formats.as_csv(view)
    assert "tool_calls" in formats.comparison_as_html(Comparison(finding(), view))
    assert "reused by unknown (not timed)" in terminal
    assert re.search(r"\| 16k \| unknown \| 1 \|.* 4.32 s \|", formats.as_markdown(view))
    assert "unknown: 4.32 s" in formats.as_html(view)


def test_printing_a_record_loads_no_template_engine():
    script = "import sys, ctxcert_cli.terminal.record; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert {"jinja2", "markupsafe", "aiohttp"}.isdisjoint(loaded)
