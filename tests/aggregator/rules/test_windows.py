"""Maintenance windows."""

from datetime import datetime

import pytest

from ctxcert_aggregator.rules.windows import Window, span

NIGHTS = {"start": "22:00", "end": "06:00", "timezone": "Europe/Berlin"}


def utc(text):
    return datetime.fromisoformat(f"2027-{text}Z")


@pytest.mark.parametrize(
    ("windows", "now", "start", "end"),
    [
        ([NIGHTS], "01-04T12:00", "01-04T21:00", "01-05T05:00"),
        ([NIGHTS], "07-05T12:00", "07-05T20:00", "07-06T04:00"),
        ([NIGHTS], "01-05T05:00", "01-05T21:00", "01-06T05:00"),
        ([NIGHTS], "03-27T23:00", "03-27T21:00", "03-28T04:00"),  # an hour short, as the clocks go forward
        ([NIGHTS | {"days": ["fri"]}], "01-09T02:00", "01-08T21:00", "01-09T05:00"),
        ([NIGHTS | {"days": ["sun"], "start": "02:15", "end": "03:00"}], "03-22T00:00", "04-04T00:15", "04-04T01:00"),
        ([NIGHTS, NIGHTS | {"start": "6:00", "end": "8:00"}], "01-05T01:00", "01-04T21:00", "01-05T07:00"),
        ([NIGHTS | {"timezone": "Pacific/Auckland", "days": ["tue"]}], "01-04T12:00", "01-05T09:00", "01-05T17:00"),
    ],
)
def test_a_window_follows_its_time_zone(windows, now, start, end):
    assert span([Window(**each) for each in windows], utc(now)) == (utc(start), utc(end))
