"""The decisions that take the time as an argument."""

from datetime import UTC, datetime, timedelta

import pytest

from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.between_runs import failed_check
from ctxcert_aggregator.rules import flags, outcomes, outliers, queue
from ctxcert_aggregator.rules.windows import Window, span
from tests.support.fleet_in_process import cell

NOW = datetime(2027, 1, 4, 12, tzinfo=UTC)  # a Monday
NIGHTS = {"start": "22:00", "end": "06:00", "timezone": "Europe/Berlin"}


def utc(text):
    return datetime.fromisoformat(f"2027-{text}Z")


def job(node, **more):
    return queue.Job(node, node, "cell", "m", "p", LEVEL_QUICK, queue.NEW, NOW, NOW, **more)


@pytest.mark.parametrize(
    ("windows", "now", "start", "end"),
    [
        ([NIGHTS], "01-04T12:00", "01-04T21:00", "01-05T05:00"),
        ([NIGHTS], "07-05T12:00", "07-05T20:00", "07-06T04:00"),
        ([NIGHTS], "01-05T05:00", "01-05T21:00", "01-06T05:00"),
        ([NIGHTS], "03-27T23:00", "03-27T21:00", "03-28T04:00"),  # an hour short, as the clocks go forward
        ([NIGHTS | {"days": ["fri"]}], "01-09T02:00", "01-08T21:00", "01-09T05:00"),
        ([NIGHTS | {"days": ["sun"], "start": "02:15", "end": "03:00"}], "03-22T00:00", "04-04T00:15", "04-04T01:00"),
        ([NIGHTS, NIGHTS | {"start": "6:00", "end": "8:00"}], "01-05T01:00", "01-04T21:00", "01-05T07:00"),
        ([NIGHTS | {"timezone": "Pacific/Auckland", "days": ["tue"]}], "01-04T12:00", "01-05T09:00", "01-05T17:00"),
    ],
)
def test_a_window_follows_its_time_zone(windows, now, start, end):
    assert span([Window(**each) for each in windows], utc(now)) == (utc(start), utc(end))


def test_a_run_is_stopped_when_its_window_has_closed():
    running = queue.Queue([job("a")], {"a": queue.OpenRun("run", "a")})

    assert queue.plan(running, {"a"}, [Window(**NIGHTS)], 1, NOW).stop == {"a": "run"}
    assert queue.plan(running, {"a"}, [Window(**NIGHTS)], 1, NOW + timedelta(hours=10)).stop == {}


@pytest.mark.parametrize(("leased", "started"), [(True, []), (False, ["b"])])
def test_a_silent_node_holds_its_place_under_the_cap_only_for_its_lease(leased, started):
    waiting = queue.Queue([job("a"), job("b")], {"a": queue.OpenRun("run", "a", leased)})

    assert [each.node for each, _ in queue.plan(waiting, {"b"}, [], 1, NOW).start] == started


def test_backoff_doubles_up_to_a_limit():
    assert [queue.backoff(n) / timedelta(minutes=1) for n in (1, 2, 3, 9, 5000)] == [5, 10, 20, 1280, 1380]


@pytest.mark.parametrize(
    ("context", "failed", "retry"),
    [(1024, [], False), (0, ["decode"], False), (0, ["fallback"], True), (0, [], True)],
)
def test_only_a_result_that_may_be_different_next_time_is_tried_again(context, failed, retry):
    assert outcomes.deserves_retry(Record(provisional_context=context, tiers=[{"failed_gates": failed}])) == retry


@pytest.mark.parametrize(("hours", "codes"), [(0.1, []), (1, ["silent"]), (25, ["silent", "long_deferred"])])
def test_silence_and_long_deferral_are_flagged(hours, codes):
    report = flags.Report(Inventory(backends=[{"name": "b"}], sent_at=NOW), seen=NOW)

    found = flags.node_flags(report, [job("a", deferred_since=NOW)], NOW + timedelta(hours=hours))

    assert [flag.code for flag in found] == codes


@pytest.mark.parametrize(
    ("own", "peers", "flagged"),
    [
        ([20, 30, 40], [[20, 30, 40]], False),
        ([24, 36, 48], [[20, 30, 40]], False),
        ([20, 30, 80], [[20, 30, 40]], False),
        ([30, 45], [[20, 30, 40]], True),
        ([30, 45], [[20, 30], [30, 45], [30, 45]], False),
        ([1.5], [[1]], False),
        ([30], [], False),
    ],
)
def test_only_a_clearly_slower_node_is_flagged(own, peers, flagged):
    def speeds(figures):
        return {(4096 << step, "time per token"): ms for step, ms in enumerate(figures)}

    assert bool(outliers.flags("m", speeds(own), [speeds(peer) for peer in peers], {})) == flagged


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
def test_the_check_between_runs(backend, check, words):
    on_gpu = cell(backend=backend, device_kind="gpu")
    on_gpu.capacity.weights_bytes = 7e9

    sentence = failed_check(on_gpu, Sample(**check), claim=8192)

    assert words in sentence if words else sentence is None
