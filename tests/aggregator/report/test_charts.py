"""What the charts draw where a figure is missing, or has parts."""

from xml.etree import ElementTree

import pytest

from ctxcert.v1.record_pb2 import Reuse
from ctxcert.v1.sample_pb2 import TURN_KIND_COLD
from ctxcert_aggregator.report import charts, formats
from tests.support.simulated_records import finding, record


def test_a_backend_without_counters_gets_words_and_not_an_empty_bar():
    made = record()
    for row in made.reuse_slope:
        row.ClearField("reused_tokens")
        row.inferred_from_timing = True

    chart = ElementTree.fromstring(charts.reuse(charts.reuse_near_claim(finding(made))["16k"]))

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
