"""How a record's figures are read."""

import pytest

from ctxcert.v1.record_pb2 import Percentiles
from ctxcert_aggregator.report import figures
from ctxcert_aggregator.report.figures import ABSENT


@pytest.mark.parametrize(("cancelled", "text"), [(0, "1 s to 2 s"), (1, "1 s to ≥2 s"), (2, "≥1 s to ≥2 s")])
def test_the_median_is_exact_while_most_turns_finished(cancelled, text):
    assert figures.span(Percentiles(p50=1000, p95=2000, count=3, lower_bounds=cancelled)) == text


def test_a_percentile_that_is_missing_is_no_zero():
    assert figures.p95(Percentiles(p50=1000, count=3)) is None
    assert figures.span(Percentiles()) == ABSENT
