"""What a new inventory means for the cells that a node had."""

from dataclasses import replace

import pytest

from ctxcert.v1.agent_service_pb2 import BackendReport, CellReport, Inventory
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP, ERROR_KIND_UNREACHABLE, Error, Sample
from ctxcert_aggregator.rules import staleness
from ctxcert_aggregator.rules.staleness import Loss, MissingCell, Reason, loss_in_certify, loss_in_fleet
from tests.support.fleet_in_process import cell

MISSING = MissingCell(cell=cell(), backend="backend", model="m")
UPGRADED = cell(backend_version="b2")
DOWN = Error(kind=ERROR_KIND_UNREACHABLE, message="refused")
BROKEN = Error(kind=ERROR_KIND_SETUP, message="a wrong key")
CHANGED = Reason("the cell changed: backend_version", "cell_changed")
UNREADABLE = Reason("the cell cannot be read: a wrong key", "unreadable")
NOT_OFFERED = Reason("the node no longer offers this model", "not_offered")


def inventory(cells=(), problems=(), backend="backend"):
    reports = [CellReport(cell=each) for each in cells]
    return Inventory(backends=[BackendReport(name=backend, cells=reports, problems=problems)])


@pytest.mark.parametrize("rule", [loss_in_fleet, loss_in_certify])
def test_a_changed_cell_ends_its_records_and_keeps_its_evidence(rule):
    assert rule(MISSING, inventory([UPGRADED])) == Loss(CHANGED, ends_records=True, ends_jobs=True)


@pytest.mark.parametrize("rule", [loss_in_fleet, loss_in_certify])
def test_a_backend_that_is_down_ends_nothing(rule):
    assert rule(MISSING, inventory(problems=[DOWN])) == Loss(Reason("refused", "unreachable"), stays_listed=True)


@pytest.mark.parametrize("without", [inventory([cell("other")]), inventory([UPGRADED], backend="another"), Inventory()])
def test_a_model_that_is_not_reported_ends_its_records_only_in_a_fleet(without):
    assert loss_in_fleet(MISSING, without) == Loss(NOT_OFFERED, ends_records=True, ends_jobs=True)
    assert loss_in_certify(MISSING, without) == Loss(NOT_OFFERED, ends_jobs=True)


def test_an_unreadable_cell_loses_its_evidence_and_stays_listed_in_a_fleet():
    unreadable = inventory(problems=[BROKEN, DOWN])
    everything_ends = Loss(UNREADABLE, ends_records=True, withdraws_evidence=True, ends_jobs=True)

    assert loss_in_certify(MISSING, unreadable) == everything_ends
    assert loss_in_fleet(MISSING, unreadable) == replace(everything_ends, stays_listed=True)


@pytest.mark.parametrize(("outage_code", "withdraws"), [("unreadable", False), ("unreachable", True)])
def test_evidence_is_withdrawn_once_while_a_cell_stays_unreadable(outage_code, withdraws):
    loss = loss_in_fleet(replace(MISSING, outage_code=outage_code), inventory(problems=[BROKEN]))

    assert loss.withdraws_evidence == withdraws


@pytest.mark.parametrize(("reported", "reason"), [(UPGRADED, CHANGED), (cell(), None), (cell(backend="ollama"), None)])
def test_only_another_cell_on_the_same_backend_replaces_one(reported, reason):
    assert staleness.why_replaced(cell(), reported) == reason


@pytest.mark.parametrize(
    ("backend", "check", "words"),
    [
        ("llama-server", {"reading": {"backend_memory_bytes": 10**8}}, "The driver shows"),
        ("ollama", {"reading": {"backend_memory_bytes": 10**8}}, None),  # it has merely unloaded the model
        ("ollama", {"placement": {"accelerator_share": 0.6}}, "Only 60%"),
        ("ollama", {"window_tokens": 4096}, "window is now 4096"),
        ("modeld", {"window_tokens": 4096}, None),
        ("modeld", {"window_tokens": 8192, "placement": {"accelerator_share": 0}}, "Only 0%"),
        ("modeld", {"window_tokens": 65536, "placement": {"accelerator_share": 0.6}}, None),
        ("vllm", {"reading": {"devices": [{"id": "0", "lost": True}]}}, "lost device"),
    ],
)
def test_the_check_between_runs_ends_only_a_claim(backend, check, words):
    on_gpu = cell(backend=backend, device_kind="gpu")
    on_gpu.capacity.weights_bytes = 7e9
    report = CellReport(cell=on_gpu, check=Sample(**check))

    reason = staleness.why_check_failed(report, claim=8192)

    if words:
        assert words in reason.sentence
    else:
        assert reason is None
    assert staleness.why_check_failed(report, claim=0) is None
