"""`ctxcert certify`: its report and its exit status."""

import re
import socket

import pytest

from ctxcert.v1 import answer_pb2
from ctxcert.v1.certificate_service_pb2 import PickRequest, Query
from ctxcert.v1.record_pb2 import VERDICT_FAIL, VERDICT_INCONCLUSIVE, VERDICT_PASS, Record
from ctxcert_aggregator.admin.local_store import open_store
from ctxcert_cli.actions.certify import exit_status
from tests.support.simulated_records import HOSTILE


@pytest.mark.long
def test_certify_checks_the_reports_path_first_and_a_failed_write_costs_no_result(scripted, certify, tmp_path):
    (tmp_path / "gone").mkdir()
    backend = scripted(
        models=(HOSTILE,), on_turn=lambda turn: (tmp_path / "gone").rmdir() if turn.number == 2 else None
    )

    early = certify(backend.url, "--report", tmp_path / "never" / "r.html")
    assert (early.status, backend.turns) == (2, [])
    assert "cannot write" in early.stderr

    late = certify(backend.url, "--report", tmp_path / "gone" / "r.html")
    assert (late.status, late.record["provisional_context"]) == (2, 1024)
    assert "The record is kept; `ctxcert report local:1 --state-dir" in late.stderr
    assert not re.search(r"[\x1b\x9b\x07\u202e]|^Certified: 999k", late.stderr, re.M)


@pytest.mark.long
def test_on_one_machine_a_fault_under_one_profile_ends_the_records_of_the_others(certify, scripted, tmp_path):
    backend = scripted()
    assert certify(backend.url, "--profile", "test").status == 0
    (tmp_path / "other.toml").write_text((tmp_path / "policy.toml").read_text().replace(".test]", ".other]"))
    backend.script.cuts_to = 600

    assert certify(backend.url, "--fresh", "--policy", tmp_path / "other.toml").tier()["failed_gates"] == ["clamp"]

    with open_store(tmp_path / "state") as store:
        [first] = store.pick(PickRequest(query=Query(node=socket.gethostname(), latency_tier="test"))).others
    assert first.state == answer_pb2.STATE_STALE
    assert "the server cut the prompt (gate clamp)" in first.reason


@pytest.mark.parametrize(
    ("verdicts", "claim", "required", "status"),
    [
        ([VERDICT_PASS, VERDICT_FAIL], 1024, 1024, 0),
        ([VERDICT_PASS, VERDICT_FAIL], 1024, 2048, 1),
        ([VERDICT_FAIL, VERDICT_INCONCLUSIVE], 0, 1, 1),
        ([VERDICT_INCONCLUSIVE, VERDICT_FAIL], 0, 1, 3),
        ([VERDICT_PASS, VERDICT_INCONCLUSIVE], 1024, 2048, 3),
        ([VERDICT_PASS, VERDICT_FAIL], 0, 1024, 3),  # the failure is above the tier that was asked for
    ],
)
def test_the_exit_status_is_1_only_if_a_failure_rules_the_required_context_out(verdicts, claim, required, status):
    issued = Record(provisional_context=claim)
    for tokens, verdict in zip((1024, 2048), verdicts, strict=True):
        issued.tiers.add(tokens=tokens, verdict=verdict)

    assert exit_status(issued, required) == status


@pytest.mark.parametrize("code", ["too_close", "forecast"])
def test_a_tier_that_was_refused_without_failing_exits_with_1_and_not_as_unmeasured(code):
    record = Record(certified_context=4096)
    record.tiers.add(tokens=4096, verdict=VERDICT_PASS)
    record.tiers.add(tokens=8192, verdict=VERDICT_INCONCLUSIVE).gates.add(code=code)

    assert (exit_status(record, 4096), exit_status(record, 8192)) == (0, 1)
