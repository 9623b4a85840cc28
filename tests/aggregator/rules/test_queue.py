"""Which job runs next."""

from datetime import timedelta

import pytest

from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert_aggregator.rules.jobs import RENEWAL, STALE
from ctxcert_aggregator.rules.queue import NodeStatus, OpenRun, Queue, plan
from ctxcert_aggregator.rules.windows import Window
from tests.aggregator.rules.builders import NOW, job

NIGHTS = Window(start="22:00", end="06:00", timezone="Europe/Berlin")
SOON = NOW + timedelta(minutes=5)


def started(decided):
    return [start.job.id for start in decided.start]


def test_a_run_is_stopped_when_its_window_has_closed():
    running = Queue([job("a")], {"a": OpenRun(id="run", job_id="a")})

    assert plan(running, {"a"}, [NIGHTS], 1, NOW).stop == {"a": "run"}
    assert plan(running, {"a"}, [NIGHTS], 1, NOW + timedelta(hours=10)).stop == {}


@pytest.mark.parametrize(("leased", "expected"), [(True, []), (False, ["b"])])
def test_a_silent_node_holds_its_place_under_the_cap_only_for_its_lease(leased, expected):
    waiting = Queue([job("a"), job("b")], {"a": OpenRun(id="run", job_id="a", leased=leased)})

    assert started(plan(waiting, {"b"}, [], 1, NOW)) == expected


def test_a_job_that_its_agent_cannot_do_holds_up_no_other():
    too_new = job("a", id="too-new", cause=STALE, missing_abilities=["Workload.users"])

    decided = plan(Queue([too_new, job("a")], {}), {"a"}, [], 1, NOW)

    assert started(decided) == ["a"]
    assert decided.waiting["too-new"] == (
        "the agent is too old for the profile p (it lacks Workload.users); upgrade the agent"
    )


def test_the_most_urgent_node_goes_first_and_begins_with_its_quick_pass():
    jobs = [job("a"), job("b", id="b-full", cause=STALE, level=LEVEL_FULL), job("b", id="b-quick", cause=RENEWAL)]

    decided = plan(Queue(jobs, {}), {"a", "b"}, [], 1, NOW)

    assert started(decided) == ["b-quick"]
    assert decided.waiting == {
        "a": "the fleet is at max_runs (1)",
        "b-full": "the node is measuring something else",
        "b-quick": "it is about to start",
    }


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"node_status": NodeStatus(paused=True), "outage": "down"}, "the node is paused"),
        ({"node_status": NodeStatus(blocked_reason="the spool is full"), "outage": "down"}, "the spool is full"),
        ({"outage": "down", "not_before": SOON}, "down"),
        ({"needs_window": True}, "no maintenance window covers the node; a run locks this backend's users out"),
        ({"not_before": SOON}, "the next try is at 2027-01-04 12:05 UTC"),
        ({"not_before": SOON, "retry_reason": "in use"}, "the next try is at 2027-01-04 12:05 UTC: in use"),
    ],
)
def test_a_job_that_cannot_start_says_why(changes, reason):
    decided = plan(Queue([job("a", **changes)], {}), {"a"}, [], 1, NOW)

    assert decided.waiting == {"a": reason}
    assert not decided.start
