"""What changed and who did it, in words."""

from typing import NamedTuple

from ctxcert.facts import changed_facts
from ctxcert.v1.cell_pb2 import Cell
from ctxcert_aggregator.report.origin import fact_text, in_fact_order
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.history import Ending

DEED_WORDS = {
    "cell.recertify": "asked for a new measurement",
    "node.pause": "paused the node",
    "node.resume": "resumed the node",
    "node.remove": "removed the node",
    "node.labels": "changed the labels",
}


class Change(NamedTuple):
    fact: str
    old: str | None  # None if it was not known
    new: str | None


def changes_of(ending: Ending | None) -> list[Change]:
    """Return the facts in which the cell after a record differs from the record's own."""
    if ending is None:
        return []
    names = in_fact_order(changed_facts(ending.cell, ending.next_cell))
    return [_change(name, ending.cell, ending.next_cell) for name in names]


def _change(name: str, before: Cell, after: Cell) -> Change:
    old = _text(before, name)
    new = _text(after, name)
    if old == new:  # two sizes may be rounded to the same text
        return Change(name, f"{before.facts[name].number:.0f}", f"{after.facts[name].number:.0f}")
    return Change(name, old, new)


def _text(cell: Cell, name: str) -> str | None:
    return fact_text(name, cell.facts[name]) if name in cell.facts else None


def actor_in_words(act: Act) -> str:
    return "the aggregator" if act.actor == Act.actor else act.actor
