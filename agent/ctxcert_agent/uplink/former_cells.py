"""Which backend had a cell that is gone, and so which old answer speaks for a changed cell.

The aggregator knows that from its lineages. The agent needs it while the aggregator has not heard of the change.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ctxcert.answers import lifecycle
from ctxcert.v1.agent_service_pb2 import CellReport, Inventory
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.cell_pb2 import Cell


def after_change(former: Inventory, before: Inventory, after: Inventory, received: Sequence[Answer]) -> Inventory:
    """Return the ids of the cells that have just gone, and of earlier ones that the aggregator takes for current."""
    still_current = {answer.cell_id for answer in received if answer.current}
    places = {cell_id: names for cell_id, names in _places(former).items() if cell_id in still_current}
    places |= _places(before)
    present = _places(after)
    gone = defaultdict(list)
    for cell_id, names in places.items():
        if cell_id not in present:
            for name in names:
                gone[name].append(CellReport(cell=Cell(id=cell_id)))
    remembered = Inventory()
    for name, reports in sorted(gone.items()):
        remembered.backends.add(name=name, cells=reports)
    return remembered


def _places(inventory: Inventory) -> dict[str, set[str]]:
    """Return the backends of each cell, by its id. Identical servers have one cell."""
    places: dict[str, set[str]] = {}
    for backend in inventory.backends:
        for report in backend.cells:
            places.setdefault(report.cell.id, set()).add(backend.name)
    return places


def predecessors(
    new_cells: Sequence[Cell], lost: Sequence[Answer], local_cells: Inventory, former: Inventory
) -> dict[str, Answer]:
    """Return the lost answer that speaks for each new cell, by the cell's id. All answers are of one profile."""
    places_now = _places(local_cells)
    places_before = _places(former)
    free = sorted(lost, key=lambda answer: answer.sequence)
    found = {}
    for cell in new_cells:
        own = [answer for answer in free if places_before.get(answer.cell_id, set()) & places_now[cell.id]]
        if answer := _paired_by_facts([cell], own).get(cell.id):
            found[cell.id] = answer
            free.remove(answer)

    # What is left may be a server that was changed and moved at once.
    configured = {backend.name for backend in local_cells.backends}
    with_a_past = {backend.name for backend in former.backends}
    arrived = [cell for cell in new_cells if not places_now[cell.id] & with_a_past]
    departed = [answer for answer in free if not places_before.get(answer.cell_id, set()) & configured]
    return found | _paired_by_facts(arrived, _distinct(departed))


def _distinct(answers: Sequence[Answer]) -> list[Answer]:
    """Return the answers whose settings no other has. No past is better than another server's."""
    counts = Counter(lifecycle.setup_key(answer.facts) for answer in answers)
    return [answer for answer in answers if counts[lifecycle.setup_key(answer.facts)] == 1]


def _paired_by_facts(cells: Sequence[Cell], answers: Sequence[Answer]) -> dict[str, Answer]:
    """Pair cells with answers for the same weights, given oldest first. A cell that was only upgraded chooses first."""
    found: dict[str, Answer] = {}
    for key_of in (lifecycle.setup_key, lifecycle.model_key):
        keys = {cell.id: key_of(cell.facts) for cell in cells}
        past = [(key_of(answer.facts), answer) for answer in answers if answer not in found.values()]
        found |= lifecycle.find_predecessors(keys, measured=found, past=past).predecessors
    return found
