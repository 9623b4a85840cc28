"""An agent of release 0.2.0 cannot learn a new CA. A rotation waits for it, and never cuts it off in silence."""

import pytest

from ctxcert.rpc import dialling
from ctxcert.v1.answer_pb2 import STATE_PROVISIONAL, STATE_STALE
from ctxcert.v1.certificate_service_pb2 import ListRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from tests.support.command import wait_until

pytestmark = pytest.mark.long


def states_on(agent):
    def rpc(channel, limit_s):
        return CertificateServiceStub(channel).List(ListRequest(), timeout=limit_s)

    try:
        return [each.state for each in dialling.call([f"unix:{agent.state}/agent.sock"], None, rpc, 20).answers]
    except dialling.CallFailed:
        return []


def test_a_rotation_waits_for_a_released_agent_until_it_is_upgraded(fleet, release, scripted):
    fleet.start()
    agent = fleet.agent("a", scripted().url)
    release.start(agent)
    wait_until(lambda: states_on(agent) == [STATE_PROVISIONAL], 120)

    assert "Not moved yet (1): a" in fleet.command("certs", "rotate-ca", "start").stdout
    refused = fleet.command("certs", "rotate-ca", "switch")
    assert refused.status == 2
    assert "locked out: a." in refused.stderr
    assert "0.2.0; upgrade that" in fleet.command("nodes", "list").stdout
    assert fleet.node("a").connected
    assert states_on(agent) == [STATE_PROVISIONAL]

    assert "Locked out (1): a" in fleet.command("certs", "rotate-ca", "switch", "--force").stdout
    wait_until(lambda: states_on(agent) == [STATE_STALE])
    wait_until(lambda: agent.said("a CA that the fleet has replaced"))
    fleet.command("certs", "rotate-ca", "undo")
    wait_until(lambda: states_on(agent) == [STATE_PROVISIONAL], 120)

    agent.stop()
    agent.start()
    wait_until(lambda: not fleet.json("certs", "rotate-ca")["not_moved"])
    for step in ("switch", "finish"):
        assert fleet.command("certs", "rotate-ca", step).status == 0
    wait_until(lambda: (agent.state / "ca.pem").read_text().count("BEGIN") == 1)
    wait_until(lambda: fleet.node("a").connected and states_on(agent) == [STATE_PROVISIONAL])
