"""Maintenance windows: wall-clock times in a time zone, which follow its daylight saving."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Literal, get_args
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field

from ctxcert.text.toml import Section

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_DAYS: list[Day] = list(get_args(Day))


def _time_of_day(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)", value.strip())
    if not match:
        raise ValueError(f'{value!r} is not a time of day; write it as "22:30"')
    return time(int(match[1]) % 24, int(match[2]))


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; write it as Europe/Berlin or UTC") from None
    return name


TimeOfDay = Annotated[time, BeforeValidator(_time_of_day)]


class Window(Section):
    start: TimeOfDay
    end: TimeOfDay  # on the next day, if it is not after the start
    timezone: Annotated[str, AfterValidator(_zone)]
    days: Annotated[list[Day], Field(min_length=1)] = _DAYS  # on which it starts
    labels: dict[str, str] = Field(default_factory=dict)


def windows_for(windows: Sequence[Window], labels: Mapping[str, str]) -> list[Window]:
    return [window for window in windows if window.labels.items() <= labels.items()]


def span(windows: Sequence[Window], now: datetime) -> tuple[datetime, datetime]:
    """The stretch that is open now, or else the next one. Windows that touch are one stretch."""
    spans = sorted(each for window in windows for each in _spans(window, now) if each[1] > max(now, each[0]))
    start, end = spans[0]
    for later_start, later_end in spans[1:]:
        if later_start <= end:
            end = max(end, later_end)
    return start, end


def _spans(window: Window, now: datetime) -> Iterator[tuple[datetime, datetime]]:
    zone = ZoneInfo(window.timezone)
    for offset in range(-1, 15):  # two weeks, since a change of the clocks can swallow a weekly window
        day = now.astimezone(zone).date() + timedelta(days=offset)
        if _DAYS[day.weekday()] in window.days:
            last_day = day + timedelta(days=window.end <= window.start)
            start, end = datetime.combine(day, window.start, zone), datetime.combine(last_day, window.end, zone)
            yield start.astimezone(UTC), end.astimezone(UTC)
