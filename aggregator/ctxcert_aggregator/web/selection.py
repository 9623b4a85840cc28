"""The overview's filters and pages, from a query string."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from typing import Any, Self
from urllib.parse import urlencode

from ctxcert.errors import ConfigError
from ctxcert.text.units import format_tokens, parse_tokens
from ctxcert_aggregator.web.fleet import STANDINGS, Entry, FleetView, NodeView

FLAGGED = "flagged"  # a mark of nodes; the other marks are of cells
MARKS = (*STANDINGS, "expiring", "downgraded", "outlier", "running", "queued", FLAGGED)
SORTS = {"node": "node name", "-context": "most context", "context": "least context"}
MOST_PER_PAGE = 1000
_HIGHEST = {"page": 999_999, "per_page": MOST_PER_PAGE, "min_users": 999_999}  # of the parameters that are numbers
_LONGEST_PATTERN = 256


@dataclass(frozen=True)
class Selection:
    """The parameters of the overview."""

    node: str = ""
    model: str = ""
    label: str = ""
    profile: str = ""
    show: str = ""
    min_context: int = 0  # certified
    min_users: int = 0
    sort: str = "node"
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
            if name in ("min_context", "min_users", "sort") and not text.strip():  # a form sends its empty fields
                continue
            if name == "min_context":
                values[name] = _token_count(name, text)
            elif name in _HIGHEST:
                values[name] = whole_number(name, text, _HIGHEST[name])
            else:
                values[name] = text.strip()
        selection = cls(**values)
        if selection.show and selection.show not in MARKS:
            raise ConfigError(f"show must be one of {', '.join(MARKS)}, not {selection.show!r}")
        if selection.sort not in SORTS:
            raise ConfigError(f"sort must be one of {', '.join(SORTS)}, not {selection.sort!r}")
        return selection

    def link(self, page: int = 1, **changes: Any) -> str:
        """Return the query string for this selection with some changes. It leaves out the defaults."""
        changed = replace(self, page=page, **changes)
        parameters = {}
        for field in fields(changed):
            value = getattr(changed, field.name)
            if value != field.default:
                parameters[field.name] = format_tokens(value) if field.name == "min_context" else value
        return "?" + urlencode(parameters)

    @property
    def cleared(self) -> Self:
        """This selection without its filters."""
        return type(self)(sort=self.sort, per_page=self.per_page)

    @property
    def has_filter(self) -> bool:
        return replace(self, page=1) != self.cleared

    def wants_figures(self, entry: Entry) -> bool:
        """Return whether an entry has the profile, users and context. Only a valid certificate has any context here."""
        if self.profile and self.profile != entry.latency_tier:
            return False
        return entry.certified_context >= self.min_context and entry.users >= self.min_users


@dataclass(frozen=True)
class Page:
    selection: Selection
    nodes: Sequence[NodeView]  # on this page, with the entries that match
    matching: int  # the number of nodes on all pages
    counts: Counter[str]  # by mark, before `show` narrows them

    @property
    def pages(self) -> int:
        return max(1, math.ceil(self.matching / self.selection.per_page))

    @property
    def entries(self) -> list[Entry]:
        return [entry for node in self.nodes for entry in node.entries]

    @property
    def usual_scopes(self) -> dict[str, str]:
        """The scope that most entries of each profile have on this page, so that it is stated once."""
        counts = Counter((entry.latency_tier, entry.scope) for entry in self.entries if entry.scope)
        usual: dict[str, str] = {}
        for (profile, scope), _ in counts.most_common():
            usual.setdefault(profile, scope)
        return usual

    @property
    def models(self) -> list[str]:
        return sorted({entry.model for entry in self.entries})


def _token_count(name: str, text: str) -> int:
    try:
        return parse_tokens(text)
    except ValueError:
        raise ConfigError(f"{name} must be a token count such as 32768 or 32k, not {text[:40]!r}") from None


def whole_number(name: str, text: str, highest: int) -> int:
    """Read a parameter that is a number from 1 to `highest`."""
    if not re.fullmatch(r"[0-9]{1,10}", text) or not 1 <= int(text) <= highest:
        raise ConfigError(f"{name} must be a whole number from 1 to {highest}, not {text[:40]!r}")
    return int(text)


def select(fleet: FleetView, selection: Selection) -> Page:
    """Return the page of the overview that a selection asks for."""
    names = _matching({node.name for node in fleet.nodes}, selection.node)
    nodes = [node for node in fleet.nodes if node.name in names and _has_label(node.node.labels, selection.label)]
    if selection.model or selection.profile or selection.min_context or selection.min_users:
        models = _matching({entry.model for entry in fleet.entries}, selection.model)
        nodes = _narrowed(nodes, lambda entry: entry.model in models and selection.wants_figures(entry))

    counts: Counter[str] = Counter()
    for node in nodes:
        if node.flags:
            counts[FLAGGED] += 1
        for entry in node.entries:
            counts.update(entry.marks)

    if selection.show == FLAGGED:
        nodes = [node for node in nodes if node.flags]
    elif selection.show:
        nodes = _narrowed(nodes, lambda entry: selection.show in entry.marks)
    nodes.sort(key=_natural_order)
    if selection.sort != "node":
        nodes.sort(key=_most_certified, reverse=selection.sort == "-context")
    start = (selection.page - 1) * selection.per_page
    return Page(selection, nodes[start : start + selection.per_page], matching=len(nodes), counts=counts)


def _narrowed(nodes: Sequence[NodeView], is_wanted: Callable[[Entry], bool]) -> list[NodeView]:
    """Return the nodes that have wanted entries, each with only those."""
    narrowed = []
    for node in nodes:
        entries = [entry for entry in node.entries if is_wanted(entry)]
        if entries:
            narrowed.append(replace(node, entries=entries))
    return narrowed


def _natural_order(node: NodeView) -> str:
    """Return a key that sorts gpu-9 before gpu-10."""
    return re.sub(r"[0-9]+", lambda digits: digits.group().zfill(20), node.name)


def _most_certified(node: NodeView) -> int:
    return max((entry.certified_context for entry in node.entries), default=0)


def _matching(names: set[str], pattern: str) -> set[str]:
    """Return the name that the pattern is. If it is none, return those that it is a part of, or matches as in a shell.

    Case is ignored.
    """
    pattern = pattern.casefold()
    exact = {name for name in names if name.casefold() == pattern}
    if pattern and exact:
        return exact
    return {name for name in names if pattern in name.casefold() or fnmatchcase(name.casefold(), pattern)}


def _has_label(labels: Mapping[str, str], wanted: str) -> bool:
    """Return whether the labels match `KEY=VALUE` or `KEY`. An empty filter matches all."""
    if not wanted:
        return True
    if "=" not in wanted:
        return wanted in labels
    key, _, value = wanted.partition("=")
    return labels.get(key) == value
