"""Jobs that someone asks for, with `ctxcert certify` or `ctxcert recertify`."""

from datetime import datetime
from typing import NamedTuple

from ctxcert.abilities import abilities_of, missing
from ctxcert.v1.admin_service_pb2 import Recertification, RecertifyRequest, Selector
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.control_service_pb2 import CertifyRequest
from ctxcert.v1.policy_pb2 import Level, Profile
from ctxcert_aggregator.judge.skew import needed_by
from ctxcert_aggregator.rules import jobs as job_rules
from ctxcert_aggregator.rules.labels import profiles_for
from ctxcert_aggregator.rules.selection import named_nodes, selects
from ctxcert_aggregator.rules.skew import too_old_reason
from ctxcert_aggregator.store import coverage, durations, jobs, nodes, spots
from ctxcert_aggregator.store.audit import Act, note
from ctxcert_aggregator.store.db.core import WORK, Refused, Sql, query, transaction
from ctxcert_aggregator.store.rows import CellRow, among, select


class AttendedJob(NamedTuple):
    id: str
    cell: Cell


class _Selected(NamedTuple):
    cell: Recertification
    profiles: list[Profile]


@transaction
def add_attended(sql: Sql, request: CertifyRequest, now: datetime) -> AttendedJob:
    """Queue the job of `ctxcert certify`. Refuse it unless exactly one cell matches and the agent can do it."""
    cell = _only_cell(sql, request.node, request.cell_id)
    abilities = abilities_of(nodes.last_hello(sql, request.node))
    if lacked := missing(needed_by(request.profile), abilities):
        raise Refused(too_old_reason(request.profile.name, lacked))
    state = job_rules.attended(request.level, now, fresh=request.fresh)
    job_id = jobs.add(sql, cell.node, cell.cell_id, request.profile, state, now)
    return AttendedJob(job_id, Cell.FromString(cell.cell))


def _only_cell(sql: Sql, node: str, cell_id: str) -> CellRow:
    statement = "SELECT * FROM cells WHERE node = ? AND ? IN ('', cell_id) AND outage = ''"
    matching = select(sql, CellRow, statement, node, cell_id)
    if len(matching) == 1:
        return matching[0]
    if not matching and (problems := _backend_problems(sql, node)):
        raise Refused(problems)
    raise Refused(f"{node} has {len(matching)} matching cells")


def _backend_problems(sql: Sql, node: str) -> str:
    [row] = sql("SELECT inventory FROM nodes WHERE name = ?", node)
    messages = []
    for backend in Inventory.FromString(row.inventory).backends:
        messages += [problem.message for problem in backend.problems]
    return "; ".join(messages)


def _selected(sql: Sql, selector: Selector) -> list[_Selected]:
    """Return the cells that a selector picks and some profile applies to. Refuse it if there are none."""
    names = named_nodes(selector)
    in_force = coverage.in_force(sql)
    labels_by_node = coverage.labels_by_node(sql, names)
    profiles_by_node = {node: profiles_for(in_force, labels) for node, labels in labels_by_node.items()}
    took_ms = durations.last_took_ms(sql, names)
    chosen = []
    for row in sql(f"SELECT node, cell_id, model FROM cells WHERE {among('node', names)} ORDER BY node, model", *names):
        profiles = profiles_by_node.get(row.node)
        if not profiles or not selects(selector, row.node, labels_by_node[row.node], row.model):
            continue
        cell = Recertification(node=row.node, cell_id=row.cell_id, model=row.model)
        if took_ms[row.node, row.cell_id]:
            cell.estimate_s = took_ms[row.node, row.cell_id] / 1000
        chosen.append(_Selected(cell, profiles))
    if not chosen:
        raise Refused("no cell matches; `ctxcert certs list` and `ctxcert nodes list` show what there is")
    return chosen


@query
def preview(sql: Sql, selector: Selector) -> list[Recertification]:
    """Return the cells that `recertify` would queue."""
    return [cell for cell, _ in _selected(sql, selector)]


@transaction
def recertify(sql: Sql, request: RecertifyRequest, level: Level.ValueType, act: Act) -> list[Recertification]:
    """Queue the selected cells to be measured afresh under their profiles, and return them."""
    chosen = _selected(sql, request.selector)
    for cell, profiles in chosen:
        spots.forget(sql, cell.node, cell.cell_id)
        for profile in profiles:
            is_valid = jobs.would_replace_valid_record(sql, cell.node, cell.cell_id, profile.name, act.now)
            state = job_rules.requested(level, act.now, has_valid_record=is_valid, at_once=request.now)
            jobs.add(sql, cell.node, cell.cell_id, profile, state, act.now)
        detail = f"{cell.model} ({cell.cell_id})"
        if request.now:
            detail += ", now"
        note(sql, act, "cell.recertify", cell.node, detail)
    sql.announce(WORK)
    return [cell for cell, _ in chosen]
