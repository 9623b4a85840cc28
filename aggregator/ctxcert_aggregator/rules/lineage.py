"""Which cell took the place of which. A lineage is the cells that one backend of a node has had for one model.

A cell's own past is the records of its lineage. Downgrades, outliers, history and the record that speaks for a changed
cell all come from there, so two backends of one model are never taken for each other.
"""

import bisect
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from ctxcert.answers.lifecycle import Past, Succession, find_predecessors, setup_key
from ctxcert.facts import identifying_values, text_of
from ctxcert.v1.cell_pb2 import Cell

# An arrival is held against only this many of the departures before it, so that a long history costs no more for each.
_RECENT_DEPARTURES = 32


class Placed(NamedTuple):
    """A cell on a backend."""

    backend: str  # as the agent's config names it; empty where that is not known
    cell: Cell


class Departure(NamedTuple):
    cell: Cell
    at: datetime
    reason: str = ""  # with which its record went stale


class Arrival(NamedTuple):
    cell: Cell
    by: datetime  # it may have come earlier


@dataclass(frozen=True, kw_only=True)
class OldCell:
    """What a store shows of a cell if it kept no lineages, as that of release 0.2.0 did."""

    cell: Cell
    issued: Sequence[datetime]  # of each record, in order
    departures: Sequence[Departure]  # in order
    is_present: bool


# What a served cell may share with the last cell of its lineage, the surest first.
_SIGNS: tuple[Callable[[Placed], Hashable], ...] = (
    lambda placed: (placed.backend, placed.cell.id),
    lambda placed: placed.cell.id,  # the server has another address
    lambda placed: placed.backend,
)


def continued(last: dict[int, Placed], served: Sequence[Placed], now: datetime) -> dict[int, int]:
    """Return the lineage that each served cell goes on with, by its position. One that starts a lineage is left out.

    All are of one node and model. `last` has the last cell of each lineage.
    """
    free = dict(last)
    found: dict[int, int] = {}
    for sign in _SIGNS:
        for position, placed in enumerate(served):
            matching = [lineage for lineage, earlier in free.items() if sign(earlier) == sign(placed)]
            if matching and position not in found:
                found[position] = matching[0]
                del free[matching[0]]

    # What is left may be a server that was changed and moved at once.
    served_ids = {placed.cell.id for placed in served}
    vacant = [lineage for lineage, earlier in free.items() if earlier.cell.id not in served_ids]
    new = [position for position in range(len(served)) if position not in found]
    departures = [Departure(free[lineage].cell, now) for lineage in vacant]
    arrivals = [Arrival(served[position].cell, now) for position in new]
    for arrival, departure in _paired_by_facts(departures, arrivals).items():
        found[new[arrival]] = vacant[departure]
    return found


def find_own_predecessors(
    cells: Mapping[str, Hashable],
    lineages: Mapping[str, int],
    measured: Container[str],
    past: Sequence[tuple[str, Hashable, Past]],
) -> Succession[Past]:
    """Do what `find_predecessors` does, but give a cell only a record of its own lineage.

    `lineages` is by cell id, and `past` has each record's cell id before its key. A model is gone only when no backend
    serves it.
    """
    own = find_predecessors(
        cells={cell_id: (lineages.get(cell_id), key) for cell_id, key in cells.items()},
        measured=measured,
        past=[((lineages.get(cell_id), key), record) for cell_id, key, record in past],
    )
    of_any_backend = find_predecessors(cells, measured, past=[(key, record) for _, key, record in past])
    return Succession(own.predecessors, of_any_backend.gone)


def traced(cells: Sequence[OldCell], now: datetime) -> list[list[str]]:
    """Return the lineages of one node and model where no backend was noted. Each lists cell ids, the latest last."""
    departures = [departure for old in cells for departure in _departures(old)]
    arrivals = [arrival for old in cells for arrival in _arrivals(old, now)]
    departures.sort(key=lambda departure: departure.at)
    arrivals.sort(key=lambda arrival: arrival.by)
    pairs = _paired_by_facts(departures, arrivals)
    lineages: list[list[str]] = []
    for position, arrival in enumerate(arrivals):
        earlier_id = departures[pairs[position]].cell.id if position in pairs else None
        ending_in_it = [lineage for lineage in lineages if lineage[-1] == earlier_id]
        if ending_in_it:
            ending_in_it[0].append(arrival.cell.id)
        else:
            lineages.append([arrival.cell.id])
    return lineages


def _departures(old: OldCell) -> list[Departure]:
    """Return when a cell went away. If its last record had ended before, only that record's time is known."""
    departures = list(old.departures)
    if old.is_present or (departures and departures[-1].at >= old.issued[-1]):
        return departures
    return [*departures, Departure(old.cell, old.issued[-1])]


def _arrivals(old: OldCell, now: datetime) -> list[Arrival]:
    """Return when a cell was first seen, and when it was seen again after each departure."""
    seen = [*old.issued, now] if old.is_present else list(old.issued)
    times = {seen[0]}
    for departure in old.departures:
        later = [time for time in seen if time > departure.at]
        times.update(later[:1])
    return [Arrival(old.cell, time) for time in sorted(times)]


class _Likeness(NamedTuple):
    """What cells are compared by."""

    kind: str | None  # of its backend
    facts: frozenset[tuple[str, str | float]]
    settings: frozenset[tuple[str, str | float]]


class _Distance(NamedTuple):
    """How unlike a cell's successor another cell is. The lowest is the most like it."""

    reason_differs: bool
    changed_settings: int


def _paired_by_facts(departures: Sequence[Departure], arrivals: Sequence[Arrival]) -> dict[int, int]:
    """Return the departure that each arrival follows, by their positions. The most alike are paired first.

    An arrival that is equally like several gets none: no past is better than another server's. Both are given
    in order of time.
    """
    cells = {each.cell.id: each.cell for each in departures} | {each.cell.id: each.cell for each in arrivals}
    likenesses = {cell_id: _likeness(cell) for cell_id, cell in cells.items()}
    candidates: dict[tuple[_Distance, int], list[int]] = {}
    for new, arrival in enumerate(arrivals):
        after = likenesses[arrival.cell.id]
        end = bisect.bisect_right(departures, arrival.by, key=lambda departure: departure.at)
        for old in range(max(0, end - _RECENT_DEPARTURES), end):
            departure = departures[old]
            before = likenesses[departure.cell.id]
            is_same_visit = departure.cell.id == arrival.cell.id and departure.at == arrival.by
            if before.kind == after.kind and not is_same_visit:
                candidates.setdefault((_distance(before, after, departure.reason), new), []).append(old)
    pairs = {}
    decided = set()
    taken = set()
    for (_, new), equally_alike in sorted(candidates.items()):
        free = [old for old in equally_alike if old not in taken]
        if new in decided or not free:
            continue
        decided.add(new)
        if len(free) == 1:
            pairs[new] = free[0]
            taken.add(free[0])
    return pairs


def _likeness(cell: Cell) -> _Likeness:
    facts = frozenset(identifying_values(cell.facts).items())
    return _Likeness(kind=text_of(cell.facts, "backend"), facts=facts, settings=setup_key(cell.facts))


def _distance(before: _Likeness, after: _Likeness, reason: str) -> _Distance:
    """Return how unlike two cells are. A stale record's reason ends with the facts in which the next cell differed."""
    _, _, named = reason.partition(": ")
    changed_facts = {name for name, _ in before.facts ^ after.facts}
    changed_settings = {name for name, _ in before.settings ^ after.settings}
    return _Distance(reason_differs=set(named.split(", ")) != changed_facts, changed_settings=len(changed_settings))
