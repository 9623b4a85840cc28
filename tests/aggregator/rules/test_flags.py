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
