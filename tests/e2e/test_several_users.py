"""Several users at once, through whole commands on scripted backends."""

import json
import re

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.record_pb2 import Record
from tests.support.command import AGENT, WITH_QUALITY, wait_until
from tests.support.fleet_processes import rows
from tests.support.shared_backend import Shared

TWO = {"users": 2}


@pytest.fixture
def shared():
    servers = []

    def start(**options):
        servers.append(Shared(**options))
        return servers[-1]

    yield start
    for server in servers:
        server.die()


def stored(tmp_path, statement):
    return rows(tmp_path / "state" / "ctxcert.db", statement)


def valid_profiles(tmp_path):
    return {name for (name,) in stored(tmp_path, f"SELECT profile_name FROM records WHERE status = {STATUS_VALID}")}


@pytest.mark.long
def test_a_sound_noisy_backend_passes_and_the_samples_show_the_overlap(shared, certify, stand_in, tmp_path):
    backend = shared(jitter_s=0.02, decode_ms=20)

    result = certify(backend.url, "--contenox", stand_in, "--users", "3", policy=WITH_QUALITY)

    record = result.record
    assert (result.status, record["provisional_context"], record["latency_tier"]) == (0, 1024, "test-3-users")
    assert (record["concurrency"], record["scope"]["users"], backend.most_open_requests) == (3, 3, 3)
    assert "3 users" in record["summary"]
    assert result.tier()["warm_before_cold"]["hits"] == result.tier()["warm_after_cold"]["hits"] == 1
    samples = [pb.Sample.FromString(data) for (data,) in stored(tmp_path, "SELECT sample FROM samples")]
    warm = [sample for sample in samples if sample.kind == pb.TURN_KIND_WARM]
    assert len({sample.nonce for sample in warm}) == 3
    assert {sample.company.user for sample in warm if sample.company.in_flight == 3} == {1, 2, 3}
    assert not any(sample.disturbance for sample in samples)
    first_facts = [sample.probe for sample in samples if sample.kind == pb.TURN_KIND_PROBE and sample.company.user][:3]
    assert len({probe.expected for probe in first_facts}) == 3


@pytest.mark.long
def test_one_request_at_a_time_fails_for_slots_only_if_the_wait_is_over_the_budget(shared, certify):
    backend = shared(at_once=1, slots=8, decode_ms=30)  # an answer takes 480 ms, whatever it says of its slots

    patient = certify(backend.url, policy=TWO)
    hurried = certify(backend.url, "--fresh", policy=TWO | {"warm.first_output_ms": 400})

    assert patient.status == 0
    assert patient.tier()["warm"]["first_output_ms"]["p50"] > 450
    assert (hurried.status, hurried.tier()["failed_gates"]) == (1, ["first_output"])
    assert hurried.record["users_limit"] == "slots"
    assert "users wait for each other's answers" in hurried.record["summary"]


@pytest.mark.long
def test_a_backend_that_turns_the_second_user_away_fails_for_slots(shared, certify):
    result = certify(shared(at_once=1, refuses=True).url, policy=TWO)

    assert (result.status, result.tier()["failed_gates"], result.record["users_limit"]) == (1, ["users"], "slots")
    assert "no slot is free" in result.said("users")


@pytest.mark.long
@pytest.mark.parametrize("what", ["facts", "questions"])
def test_a_backend_that_leaks_between_users_fails_isolation(shared, certify, what):
    result = certify(shared(leaks=what).url, policy=TWO | WITH_QUALITY)

    assert result.status == 1
    assert "isolation" in result.tier()["failed_gates"]
    assert "held another user's facts" in result.record["summary"]


@pytest.mark.long
@pytest.mark.alone
def test_a_decode_that_stalls_during_the_prefill_of_another_user_fails_for_speed(shared, certify):
    backend = shared(stall_s=1.2)  # 10 ms a token alone, and 90 ms beside a cold turn

    result = certify(backend.url, "--users", "1,2", policy={"decode_ms_per_token": 60, "cold.turn_ms": 9000})

    one, two = json.loads(result.stdout)
    assert (result.status, one["provisional_context"], two["provisional_context"]) == (1, 1024, 0)
    [tier] = two["tiers"]
    assert (tier["failed_gates"], two["users_limit"]) == (["decode"], "speed")
    assert (tier["warm"]["misses"], tier["warm_before_cold"]["misses"]) == (0, 1)


@pytest.mark.long
def test_the_table_names_each_limit_and_every_number_keeps_its_record(shared, certify, tmp_path):
    backend = shared(at_once=1, cache="last", window=1024, decode_ms=5)

    result = certify(backend.url, "--users", "2,1,4", "--tiers", "1k,2k", "--report", tmp_path / "r.md", json=False)

    assert result.status == 1
    assert [re.split(" {2,}", line) for line in result.stdout.splitlines()[-4:]] == [
        ["USERS", "CONTEXT", "LIMIT", "PROFILE", "RECORD"],
        ["1", "1k provisional", "window at 2k", "test", "local:1"],
        ["2", "none", "eviction at 1k", "test-2-users", "local:2"],
        ["4", "none", "eviction at 1k", "test-4-users", "local:3"],
    ]
    assert "profile test-2-users, level quick, tiers 1k." in result.stderr
    assert {path.name for path in tmp_path.glob("r*.md")} == {"r.md", "r-2-users.md", "r-4-users.md"}
    assert valid_profiles(tmp_path) == {"test", "test-2-users", "test-4-users"}


@pytest.mark.long
def test_a_fault_with_two_users_leaves_the_record_for_one_alone(shared, certify, tmp_path):
    backend = shared(on_turn=lambda turn: "error" if backend.open_requests > 1 else 0.03)

    one = certify(backend.url)
    two = certify(backend.url, "--users", "2")
    still_valid = valid_profiles(tmp_path)
    again = certify(backend.url, "--fresh")

    assert (one.status, two.status, two.tier()["failed_gates"]) == (0, 1, ["stability"])
    assert "test" in still_valid
    assert (again.status, again.record["earlier_errors"]) == (0, [])


def test_modeld_is_refused_for_its_one_slot_without_a_turn(scripted, certify):
    result = certify(scripted(dialect="modeld").url, "--users", "2")

    assert (result.status, result.record["users_limit"]) == (1, "slots")
    assert result.record["provenance"]["sample_ids"] == []
    assert "The backend has one slot" in result.record["summary"]


@pytest.mark.long
def test_two_users_of_the_agent_workload(certify, tool_backend, stand_in_agent):
    backend = tool_backend(decode_ms=10)

    result = certify(backend.url, "--contenox", stand_in_agent(), "--users", "2", policy=AGENT)

    assert (result.status, result.record["provisional_context"]) == (0, 4096), result.record["summary"]
    assert "agent workload with the stock agent, 2 users" in result.record["summary"]
    assert result.tier(4096)["warm_after_cold"]["hits"] == 1


@pytest.mark.long
def test_a_fleet_measures_a_profile_with_two_users(fleet, shared):
    fleet.start(config='level = "quick"', policy=TWO)
    fleet.agent("a", shared(decode_ms=15).url, interval_s=1).start()

    [(data,)] = wait_until(lambda: fleet.rows("SELECT record FROM records"))

    record = Record.FromString(data)
    assert (record.provisional_context, record.scope.users) == (1024, 2), record.summary
    fleet.check_evidence()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--users", "0"], "not a list of numbers of users"),
        (["--users", "2,2"], "2 is listed twice"),
        (["--users", "1,33"], "users must be from 1 to 32"),
        (["--users", "2", "--level", "full", "--pause", "1m"], "only with one user"),
    ],
)
def test_impossible_numbers_are_refused_before_anything_is_measured(certify, arguments, words):
    result = certify("http://127.0.0.1:9", *arguments)

    assert result.status == 2
    assert words in result.stderr


@pytest.mark.long
def test_a_dry_run_plans_each_number_and_takes_no_turn(shared, certify):
    backend = shared()

    plans = json.loads(certify(backend.url, "--users", "1,4", "--dry-run").stdout)
    printed = certify(backend.url, "--users", "1,4", "--dry-run", json=False)

    assert [plan["profile"]["name"] for plan in plans] == ["test", "test-4-users"]
    assert (printed.status, "for the whole table" in printed.stdout, backend.turns) == (0, True, [])


@pytest.mark.long
@pytest.mark.alone
def test_a_time_limit_is_shared_so_that_every_number_gets_a_record(shared, certify):
    result = certify(shared(decode_ms=200).url, "--users", "1,2", "--max-time", "16s")

    records = json.loads(result.stdout)
    assert [(each["concurrency"], each["interruption"]["kind"]) for each in records] == [
        (1, "ERROR_KIND_OUT_OF_TIME"),
        (2, "ERROR_KIND_OUT_OF_TIME"),
    ]


@pytest.mark.long
def test_a_leak_is_not_retried_away(shared, certify):
    backend = shared(decode_ms=8, leaks="questions")
    first = certify(backend.url, "--users", "2")
    backend.leaks = None

    again = certify(backend.url, "--users", "2")

    assert "isolation" in set(first.tier()["failed_gates"]) & set(again.tier()["failed_gates"])
    assert again.status == 1
