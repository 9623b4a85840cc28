"""Maintenance windows: wall-clock times in a time zone, which follow its daylight saving."""

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import Annotated, Literal, NamedTuple, get_args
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
    hour, minute = match.groups()
    return time(int(hour) % 24, int(minute))


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone; write it as Europe/Berlin or UTC") from None
    return name


TimeOfDay = Annotated[time, BeforeValidator(_time_of_day)]


class Window(Section):
    """A time of day in which nodes with these labels may be measured."""

    start: TimeOfDay
    end: TimeOfDay  # on the next day, if it is not after the start
    timezone: Annotated[str, AfterValidator(_zone)]
    days: Annotated[list[Day], Field(min_length=1)] = _DAYS  # on which it starts
    labels: dict[str, str] = Field(default_factory=dict)


class Span(NamedTuple):
    """One opening of a window, in UTC."""

    start: datetime
    end: datetime


def windows_for(windows: Sequence[Window], labels: Mapping[str, str]) -> list[Window]:
    """Return the windows that cover a node with these labels."""
    return [window for window in windows if window.labels.items() <= labels.items()]


def span(windows: Sequence[Window], now: datetime) -> Span:
    """Return the opening that is under way, or else the next one. Windows that touch count as one."""
    openings: list[Span] = []
    for window in windows:
        openings += _openings(window, now)
    first, *later = sorted(openings)
    end = first.end
    for opening in later:
        if opening.start <= end:
            end = max(end, opening.end)
    return Span(first.start, end)


def open_share(windows: Sequence[Window], now: datetime) -> float:
    """Return the share of the coming week in which any of the windows is open."""
    week = timedelta(weeks=1)
    open_for = timedelta()
    counted_until = now
    for opening in sorted(opening for window in windows for opening in _openings(window, now)):
        start = max(opening.start, counted_until)
        end = min(opening.end, now + week)
        if end > start:
            open_for += end - start
            counted_until = end
    return open_for / week


def _openings(window: Window, now: datetime) -> Iterator[Span]:
    """Yield a window's openings that have not ended yet."""
    zone = ZoneInfo(window.timezone)
    today = now.astimezone(zone).date()
    for offset in range(-1, 15):  # two weeks, since a change of the clocks can swallow a weekly window
        first_day = today + timedelta(days=offset)
        if _DAYS[first_day.weekday()] not in window.days:
            continue
        last_day = first_day
        if window.end <= window.start:
            last_day += timedelta(days=1)
        start = datetime.combine(first_day, window.start, zone).astimezone(UTC)
        end = datetime.combine(last_day, window.end, zone).astimezone(UTC)
        if end > start and end > now:
            yield Span(start, end)
