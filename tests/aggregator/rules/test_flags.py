"""What an operator is told about a node."""

from datetime import timedelta

import pytest

from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert_aggregator.rules.flags import LastReport, node_flags
from tests.aggregator.rules.builders import NOW, job

HEALTHY = LastReport(Inventory(backends=[{"name": "b"}], sent_at=NOW), seen=NOW)


@pytest.mark.parametrize(("hours", "codes"), [(0.1, []), (1, ["silent"]), (25, ["silent", "long_deferred"])])
def test_silence_and_long_deferral_are_flagged(hours, codes):
    found = node_flags(HEALTHY, [job("a", deferred_since=NOW)], NOW + timedelta(hours=hours))

    assert [flag.code for flag in found] == codes


def test_an_agent_is_flagged_once_for_each_profile_that_it_is_too_old_for():
    jobs = [
        job("a", model="m", missing_abilities=["B"]),
        job("a", model="n", missing_abilities=["A", "B"]),
        job("a", profile_name="possible"),
    ]

    [flag] = node_flags(HEALTHY, jobs, NOW)

    assert flag.code == "too_old"
    assert flag.sentence == "The agent is too old for the profile p (it lacks A, B); upgrade the agent."
