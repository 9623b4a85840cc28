"""Correcting the aggregator's answers by what the agent sees now, which the aggregator may not have heard yet."""

from collections.abc import Sequence

from ctxcert.answers import lifecycle, states, unseen
from ctxcert.facts import changed_facts, text_of
from ctxcert.rpc.problems import OUTAGES, problems_of
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.cell_pb2 import Cell, UnreadServer
from ctxcert.v1.sample_pb2 import ERROR_KIND_UNREACHABLE, Error, Sample
from ctxcert_agent.uplink import former_cells


def after_restart(saved: Inventory) -> Inventory:
    """Return the cells that an earlier process saw, marked as unseen: they have an outage as their `check`."""
    marked = Inventory()
    marked.CopyFrom(saved)
    for backend in marked.backends:
        for report in backend.cells:
            if not report.HasField("check"):
                report.check.error.kind = ERROR_KIND_UNREACHABLE
    return marked


def _is_unseen(report: CellReport) -> bool:
    return report.check.error.kind in OUTAGES


def local_cells_after(reports: Sequence[BackendReport], before: Inventory) -> Inventory:
    """Return the cells that this node has after a check. A cell that cannot be read has the error as its `check`."""
    cells_before = {backend.name: backend.cells for backend in before.backends}
    seen_now = {found.cell.id for report in reports for found in report.cells}
    after = Inventory()
    for report in reports:
        # Two backends may offer the same cell. The one that is seen keeps it, and the other counts as never read.
        saved = cells_before.get(report.name, ())
        earlier = [each for each in saved if not (_is_unseen(each) and each.cell.id in seen_now)]
        after.backends.add(name=report.name, cells=_cells_of_backend(report, earlier), unread=report.unread)
    return after


def _cells_of_backend(report: BackendReport, before: Sequence[CellReport]) -> list[CellReport]:
    """Return the reported cells, and the earlier ones that only a problem kept out of the report.

    A backend that is away has not changed. A cell that cannot be read may still be serving, so it is kept and marked
    until it is read again.
    """
    by_model = {text_of(found.cell.facts, "model_name"): CellReport(cell=found.cell) for found in report.cells}
    for earlier in before:
        model = text_of(earlier.cell.facts, "model_name") or ""
        if model in by_model:
            continue
        problems = problems_of(report, model)
        faults = [problem for problem in problems if problem.kind not in OUTAGES]
        if faults:
            error = Error(kind=faults[0].kind, message=faults[0].message)
            by_model[model] = CellReport(cell=earlier.cell, check=Sample(error=error))
        elif problems:
            by_model[model] = earlier
    return list(by_model.values())


def corrected_answers(node: str, received: Sequence[Answer], local_cells: Inventory, former: Inventory) -> list[Answer]:
    """Return the answers to serve: those received, made stale where their cell is not seen as it was."""
    unseen_ids = set()
    read_errors = {}
    for backend in local_cells.backends:
        for report in backend.cells:
            if _is_unseen(report):
                unseen_ids.add(report.cell.id)
            elif report.HasField("check"):
                read_errors[report.cell.id] = report.check.error.message
    answers = []
    for answer in _answers_for_cells(node, received, local_cells, former):
        if answer.sequence and answer.cell_id in read_errors:
            answers.append(states.stale(answer, f"the cell cannot be read: {read_errors[answer.cell_id]}"))
        else:
            answers.append(answer)
    return unseen.as_far_as_seen(answers, unseen_ids, _never_read(local_cells))


def _never_read(local_cells: Inventory) -> list[UnreadServer]:
    models_by_address = {}
    for backend in local_cells.backends:
        models_by_address[backend.name] = {text_of(report.cell.facts, "model_name") or "" for report in backend.cells}
    return unseen.never_read(local_cells.backends, models_by_address)


def outline(local_cells: Inventory) -> list[object]:
    """Return what has to differ for a check to count as news: each cell's id and trouble, and the unread servers."""
    parts: list[object] = []
    for backend in local_cells.backends:
        parts += backend.unread
        for report in backend.cells:
            parts.append((backend.name, report.cell.id, report.HasField("check"), _is_unseen(report)))
    return parts


def _answers_for_cells(
    node: str, received: Sequence[Answer], local_cells: Inventory, former: Inventory
) -> list[Answer]:
    """Return the answers with the aggregator's idea of the current cells replaced by the local ones.

    A cell that the aggregator has not heard of gets an answer too. Otherwise another cell of the same model would
    answer in its place.
    """
    cells = {report.cell.id: report.cell for backend in local_cells.backends for report in backend.cells}
    answers = []
    lost = []  # records of cells that the aggregator takes for current, and that are not here
    for answer in received:
        if answer.cell_id in cells or not answer.current:
            answers.append(answer)
        elif answer.sequence:
            lost.append(answer)

    current = [answer for answer in received if answer.current]
    known_ids = {answer.cell_id for answer in current}
    new_cells = [cell for cell in cells.values() if cell.id not in known_ids]
    examples = {answer.latency_tier: answer for answer in current} or {"": Answer()}  # an answer of each profile
    profiles = sorted(examples)
    predecessors = {}
    for profile in profiles:
        of_profile = [answer for answer in lost if answer.latency_tier == profile]
        predecessors[profile] = former_cells.predecessors(new_cells, of_profile, local_cells, former)
    for cell in new_cells:
        for profile in profiles:
            predecessor = predecessors[profile].get(cell.id)
            if predecessor is None:
                answer = states.never_measured()
                answer.profile_users = examples[profile].profile_users
                answer.profile_workload = examples[profile].profile_workload
            else:
                lost.remove(predecessor)
                answer = _after_change(predecessor, cell)
            answers.append(states.about(answer, node, cell, profile))

    for answer in lost:
        gone = states.stale(answer, "the agent no longer sees this cell")
        gone.current = False
        answers.append(gone)
    return answers


def _after_change(before: Answer, cell: Cell) -> Answer:
    """Return the answer of an earlier cell as stale, with any figure that carries over to the changed cell."""
    earlier_cell = Cell(facts=before.facts)
    answer = states.stale(before, f"the cell changed: {', '.join(changed_facts(earlier_cell, cell))}")
    answer.provisional_context = lifecycle.carried_over(lifecycle.claim_of(before), earlier_cell, cell)
    return answer
