"""What a node's new inventory means for the cells that it had before, and for their records."""

from dataclasses import dataclass

from ctxcert.answers.lifecycle import replaces
from ctxcert.facts import changed_facts, text_of
from ctxcert.rpc.problems import OUTAGES, problems_of
from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_OPERATOR
from ctxcert_aggregator.judge.between_runs import failed_check

# Why a cell is missing from an inventory. These codes are stored, so they never change.
CELL_CHANGED = "cell_changed"
UNREACHABLE = "unreachable"
UNREADABLE = "unreadable"
NOT_OFFERED = "not_offered"
UNSEEN = "unseen"  # the agent has restarted, and has not reported it since
# Other reasons for which a record ends.
PROFILE_CHANGED = "profile_changed"
LENDER_REVOKED = "lender_revoked"
WRONG_CLOCK = "wrong_clock"
# A record that ended for one of these says nothing against its cell or its evidence.
NO_FAULT_OF_THE_CELL = (CELL_CHANGED, NOT_OFFERED, PROFILE_CHANGED, LENDER_REVOKED, WRONG_CLOCK)
# The operator chooses these anew for each run of `ctxcert certify`.
_CHOSEN_FACTS = ("chain_digest", "agent_digest", "context_digest")


@dataclass(frozen=True)
class Reason:
    """Why a record ended or a cell is out of service. People read the sentence; only the code may decide anything."""

    sentence: str
    code: str = ""


@dataclass(frozen=True, kw_only=True)
class MissingCell:
    """A cell that the node had, and that its new inventory lacks."""

    cell: Cell
    backend: str  # as the agent's config names it
    model: str
    outage_code: str = ""  # set if the last inventory lacked it too


@dataclass(frozen=True)
class Loss:
    """What has to be done about a missing cell."""

    reason: Reason
    stays_listed: bool = False  # with the reason as its outage
    ends_records: bool = False
    withdraws_evidence: bool = False
    ends_jobs: bool = False


def disproved(why: str) -> Reason:
    return Reason(f"a new run failed: {why}")


def model_name(cell: Cell) -> str:
    return text_of(cell.facts, "model_name") or ""


def loss_in_fleet(missing: MissingCell, inventory: Inventory) -> Loss:
    """Return what to do about a cell that is missing from an inventory of the whole node."""
    reason = _why_missing(missing, inventory)
    if reason.code == UNREACHABLE and missing.outage_code == UNSEEN:
        return Loss(Reason(reason.sentence, UNSEEN), stays_listed=True)
    if reason.code == UNREACHABLE:
        return Loss(reason, stays_listed=True)  # a backend that is down has not changed
    if reason.code != UNREADABLE:
        return Loss(reason, ends_records=True, ends_jobs=True)
    # It stays listed because it may still be serving, and a twin's record must not answer in its place.
    if missing.outage_code == UNREADABLE:
        return Loss(reason, stays_listed=True)
    # Whatever comes back has to be measured again.
    return Loss(reason, stays_listed=True, ends_records=True, withdraws_evidence=True, ends_jobs=True)


def loss_in_certify(missing: MissingCell, inventory: Inventory) -> Loss:
    """Return what to do about a missing cell when `ctxcert certify` reports. It reports only one model."""
    reason = _why_missing(missing, inventory)
    if reason.code == UNREACHABLE:
        return Loss(reason, stays_listed=True)
    if reason.code == UNREADABLE:
        return Loss(reason, ends_records=True, withdraws_evidence=True, ends_jobs=True)
    reported = [report.cell for report in _backend_named(missing.backend, inventory).cells]
    if reason.code == CELL_CHANGED and not any(differs_only_by_options(missing.cell, cell) for cell in reported):
        return Loss(reason, ends_records=True, ends_jobs=True)
    return Loss(reason, ends_jobs=True)  # another model or route is being certified, which says nothing about this one


def _why_missing(missing: MissingCell, inventory: Inventory) -> Reason:
    backend = _backend_named(missing.backend, inventory)
    for report in backend.cells:
        if model_name(report.cell) == missing.model:
            return _change(missing.cell, report.cell)
    problems = problems_of(backend, missing.model)
    if not problems:
        return Reason("the node no longer offers this model", NOT_OFFERED)
    message = problems[0].message
    if all(problem.kind in OUTAGES for problem in problems):
        return Reason(message or "the backend does not answer", UNREACHABLE)
    return Reason(f"the cell cannot be read: {message}", UNREADABLE)


def _backend_named(name: str, inventory: Inventory) -> BackendReport:
    for backend in inventory.backends:
        if backend.name == name:
            return backend
    return BackendReport()


def _change(before: Cell, after: Cell) -> Reason:
    changed = ", ".join(changed_facts(before, after)) or "its route"
    return Reason(f"the cell changed: {changed}", CELL_CHANGED)


def why_replaced(earlier: Cell, cell: Cell) -> Reason | None:
    """Return why an earlier cell's records end now that this cell is reported, or None if they do not."""
    return _change(earlier, cell) if replaces(cell, earlier) else None


def differs_only_by_options(earlier: Cell, cell: Cell) -> bool:
    """Return whether the options of `ctxcert certify` explain all that differs, so that nothing has changed.

    These are --raw, --chain, --agent, --context-dir, and a --fact that is not repeated.
    """
    for name in changed_facts(earlier, cell):
        is_left_out = name not in cell.facts
        was_declared = name in earlier.facts and earlier.facts[name].source == FACT_SOURCE_OPERATOR
        if name in _CHOSEN_FACTS or (is_left_out and (was_declared or name == "contenox_version")):
            continue
        return False
    return True


def why_check_failed(report: CellReport, claim: int, split_bytes: float = 0) -> Reason | None:
    """Return why the check between runs ends a cell's records, or None if it does not. `claim` is their largest."""
    if not claim:
        return None
    sentence = failed_check(report.cell, report.check, claim, split_bytes)
    return Reason(f"a check between runs failed: {sentence}") if sentence else None
