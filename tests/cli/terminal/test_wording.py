"""The terminal and every report word a record's scope, its evidence and its open tiers alike."""

import csv
import html
import re

import pytest

from ctxcert.v1 import record_pb2 as pb
from ctxcert_aggregator.report import formats, rows, tables
from ctxcert_cli.terminal.record import print_record
from ctxcert_cli.terminal.window_settings import settings_for
from tests.support.released_record import released_record
from tests.support.simulated_records import finding, record


@pytest.fixture
def outputs(capsys):
    """Return a function that gives a record as the terminal, Markdown and HTML show it."""

    def show(made):
        print_record(made)
        view = finding(made)
        markdown = formats.as_markdown(view).replace("\\", "")
        page = re.sub(r"<style>.*?</style>", "", formats.as_html(view), flags=re.S)
        return [capsys.readouterr().out, markdown, html.unescape(page)]

    return show


def with_open_tiers():
    """Return a record whose 8k is too close to the budget, and whose cold turns were not tried at 16k."""
    made = record()
    close, spared = made.tiers[1:3]
    close.verdict = close.warm.verdict = pb.VERDICT_INCONCLUSIVE
    close.warm.turn_ms.p95_bound = 41_500
    close.gates.add(gate="turn", verdict=close.verdict, code="too_close", sentence="It may be 41.5 s.", stops_warm=True)
    spared.verdict = pb.VERDICT_NOT_RUN
    spared.cold.CopyFrom(pb.Latency(verdict=pb.VERDICT_NOT_RUN))
    spared.gates.add(gate="turn", verdict=spared.verdict, code="forecast", sentence="It needs 400 s.", stops_cold=True)
    return made


@pytest.mark.parametrize("make", [record, released_record])
def test_every_output_states_the_scope(outputs, make):
    made = make()
    scope = f"Scope: stable-context workload, one user, {made.output_tokens} output tokens, long-lived contenox caller"
    view = finding(made)

    for text in [*outputs(made), formats.as_csv(view), formats.as_json(view), settings_for(made)]:
        assert scope in text


def test_a_released_record_shows_counts_in_place_of_its_percentages(outputs):
    made = released_record()
    assert "Confidence that 95%" in made.confidence

    for text in outputs(made):
        assert re.search(r"In budget were \d+ of \d+ warm turns at 1k and \d+ of \d+ cold turns at 1k\.", text)
        assert "onfidence" not in text


def test_a_ladder_that_ends_below_what_fits_says_at_least(outputs):
    made = released_record()

    for text in outputs(made):
        assert "at least 1k" in text
    assert finding(record()).contexts["fits"] == "64k"


def test_a_released_capacity_cell_that_a_setting_stopped_loses_the_label():
    made = record()
    made.cell_reading = "capacity cell"
    made.tiers[3].gates.add(gate="clamp", verdict=pb.VERDICT_FAIL)

    assert "capacity cell" in finding(record()).hardware_class
    assert "capacity cell" not in finding(made).hardware_class


def test_tiers_that_are_too_close_to_call_or_not_tried_say_so(outputs):
    made = with_open_tiers()

    for text in outputs(made):
        for words in ("too close to the budget: turn", "It may be 41.5 s.", "not tried: turn", "It needs 400 s."):
            assert words in text
    [warm] = [row for row in tables.latency(finding(made)).rows if row[:2] == ("8k", "warm")]
    assert warm[5].endswith(" (41.5 s)")
    in_csv = list(csv.DictReader(formats.as_csv(finding(made)).splitlines()))
    [close] = [row for row in in_csv if (row["tier_tokens"], row["turns"]) == ("8192", "warm")]
    assert (close["codes"], float(close["turn_ms_p95_bound"])) == ("too_close", 41_500)


def test_a_tier_with_no_turns_at_all_is_not_tried_in_one_row():
    tier = pb.TierResult(tokens=8192, verdict=pb.VERDICT_NOT_RUN)
    tier.gates.add(gate="turn", verdict=pb.VERDICT_NOT_RUN, code="forecast", stops_cold=True)

    assert [(row.turns, row.verdict_text) for row in rows.tier_rows(tier, record().profile)] == [
        ("", "not tried: turn")
    ]


def test_the_time_under_load_is_stated(outputs):
    made = record()
    made.least_load_s = 600
    for tier, load_s in zip(made.tiers, [12, 0, 655.2, 0, 0, 0], strict=True):
        tier.load_s = load_s

    for text in outputs(made):
        assert "Time under load: 12 s at 4k, 655 s at 16k; confirming a tier takes at least 600 s." in text


def test_reports_give_the_tokens_of_each_kind_of_turn():
    view = finding(record())

    for table in (tables.latency(view), tables.reuse(view)):
        headings = [column.heading for column in table.columns]
        at = headings.index("Prompt")
        of_4k = [row for row in table.rows if row[0] == "4k"]
        assert headings[at + 1] == "Completion"
        assert {row[at + 1] for row in of_4k} == {"256"}
        assert {row[at] for row in of_4k if row[1] in ("cold", "warm")} == {"3,824"}
