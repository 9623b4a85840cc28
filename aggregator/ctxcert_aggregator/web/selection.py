"""The overview's filters and pages, from a query string."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Self
from urllib.parse import urlencode

from ctxcert.errors import ConfigError
from ctxcert_aggregator.web.fleet import STANDINGS, Entry, Fleet, Host

FLAGGED = "flagged"  # of nodes; the other marks are of cells
MARKS = (*STANDINGS, "expiring", "downgraded", "outlier", "running", "queued", FLAGGED)
_MOST = {"page": 999_999, "per_page": 1000}
_LONGEST_PATTERN = 256


@dataclass(frozen=True)
class Selection:
    node: str = ""
    model: str = ""
    label: str = ""
    profile: str = ""
    show: str = ""
    page: int = 1
    per_page: int = 50

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Self:
        names = [field.name for field in fields(cls)]
        values: dict[str, Any] = {}
        for name, text in query.items():
            if name not in names:
                raise ConfigError(f"there is no parameter {name!r}; there are {', '.join(names)}")
            if name in values or len(text) > _LONGEST_PATTERN:
                raise ConfigError(f"give {name} once, in at most {_LONGEST_PATTERN} characters")
            values[name] = whole_number(name, text, _MOST[name]) if name in _MOST else text.strip()
        if values.get("show", "") not in ("", *MARKS):
            raise ConfigError(f"show must be one of {', '.join(MARKS)}, not {values['show']!r}")
        return cls(**values)

    def link(self, **changes: Any) -> str:
        """The query for this selection with some changes, on its first page unless they name another."""
        changed = replace(replace(self, page=1), **changes)
        pairs = [(field.name, getattr(changed, field.name), field.default) for field in fields(self)]
        return "?" + urlencode([(name, value) for name, value, default in pairs if value != default])

    @property
    def narrows(self) -> bool:
        return any((self.node, self.model, self.label, self.profile, self.show))


@dataclass(frozen=True)
class Page:
    selection: Selection
    hosts: Sequence[Host]  # on this page, with the entries that match
    matching: int  # on all pages
    counts: Counter[str]  # by mark, before `show` narrows them

    @property
    def pages(self) -> int:
        return max(1, math.ceil(self.matching / self.selection.per_page))

    @property
    def models(self) -> list[str]:
        return sorted({entry.model for host in self.hosts for entry in host.entries})


def whole_number(name: str, text: str, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or not 1 <= int(text) <= most:
        raise ConfigError(f"{name} must be a whole number from 1 to {most}, not {text[:40]!r}")
    return int(text)


def select(fleet: Fleet, selection: Selection) -> Page:
    def wanted(entry: Entry) -> bool:
        return _matches(entry.model, selection.model) and selection.profile in ("", entry.latency_tier)

    hosts = [
        replace(host, entries=list(filter(wanted, host.entries)))
        for host in fleet.hosts
        if _matches(host.node.name, selection.node) and _has_label(host.node.labels, selection.label)
    ]
    hosts = [host for host in hosts if host.entries or not (selection.model or selection.profile)]
    counts = Counter(mark for host in hosts for entry in host.entries for mark in entry.marks)
    counts[FLAGGED] = sum(bool(host.flags) for host in hosts)
    if selection.show == FLAGGED:
        hosts = [host for host in hosts if host.flags]
    elif selection.show:
        hosts = [replace(host, entries=[e for e in host.entries if selection.show in e.marks]) for host in hosts]
        hosts = [host for host in hosts if host.entries]
    hosts.sort(key=lambda host: re.sub(r"[0-9]+", lambda number: number[0].zfill(20), host.node.name))
    start = (selection.page - 1) * selection.per_page
    return Page(selection, hosts[start : start + selection.per_page], len(hosts), counts)


def _matches(name: str, pattern: str) -> bool:
    """Any part of the name, or the whole of it by a shell pattern."""
    name, pattern = name.casefold(), pattern.casefold()
    return pattern in name or fnmatchcase(name, pattern)


def _has_label(labels: Mapping[str, str], wanted: str) -> bool:
    key, equals, value = wanted.partition("=")
    return not wanted or (key in labels and (not equals or labels[key] == value))
