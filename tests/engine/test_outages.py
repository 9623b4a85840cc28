"""A certificate of the real llama-server, through the real contenox, outlasts all that does not change its cell."""

import shutil
import signal
import time

import pytest

from ctxcert.rpc.dialling import call
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.admin_service_pb2 import NODE_STATE_PAUSED, SetNodeStateRequest
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from tests.engine.conftest import program, when_ready
from tests.support.command import wait_until
from tests.support.network import free_ports


@pytest.mark.long
def test_chmod_a_forwarder_a_reboot_and_a_twin_cost_no_certificate(fleet, host, start, shallow_model, contenox):
    model = shutil.copy(shallow_model, fleet.folder / "model.gguf")
    port, twins_port = free_ports(2)

    def serve(port, *flags):
        options = ["--host", "127.0.0.1", "--port", port, "--offline", "--threads", 1, "-np", 1, "--alias", "smol"]
        server = start(program("LLAMA_SERVER_BIN"), "-m", model, *options, *flags)
        when_ready(f"http://127.0.0.1:{port}", "/health")
        return server

    def answers():
        """Return what the agent and the aggregator say."""
        query = Query(node="a", model="smol", backend="llama-server")
        sockets = [agent.state / "agent.sock", fleet.aggregator.state / "admin.sock"]
        return [call([f"unix:{path}"], None, lambda channel, _: get(channel, query), 30) for path in sockets]

    def both_say(state, words=""):
        wait_until(lambda: all(each.state == state and words in each.reason for each in answers()))

    def after_checks():
        """Wait for so many inventories that a whole check lies between them."""
        for _ in range(4):
            seen = fleet.rows("SELECT seen_ms FROM nodes WHERE name = 'a'")
            wait_until(lambda seen=seen: fleet.rows("SELECT seen_ms FROM nodes WHERE name = 'a'") != seen)

    server = serve(port, "-c", 512)
    started = time.time()
    fleet.start(policy={"tiers": [512]})
    twin = f'[[backends]]\nurl = "http://127.0.0.1:{twins_port}"'
    agent = fleet.agent("a", host.forward(port).url, backend=twin, top=f'contenox = "{contenox}"', interval_s=1).start()
    [certificate] = wait_until(fleet.valid, 200)
    fleet.call("SetNodeState", SetNodeStateRequest(name="a", state=NODE_STATE_PAUSED))
    both_say(pb.STATE_PROVISIONAL)
    assert "model_digest" in answers()[0].facts

    wait_until(lambda: time.time() > started + 3)
    model.chmod(model.stat().st_mode)
    after_checks()
    both_say(pb.STATE_PROVISIONAL)

    server.terminate()
    wait_until(lambda: "closed the connection" in str(fleet.node("a").flags))
    both_say(pb.STATE_PROVISIONAL)

    agent.stop(signal.SIGKILL)
    agent.start()
    both_say(pb.STATE_STALE, "has not seen its backend")
    serve(port, "-c", 512)
    both_say(pb.STATE_PROVISIONAL)

    unreadable_twin = serve(twins_port, "-c", 256, "--api-key", "unknown-to-the-agent")
    both_say(pb.STATE_AMBIGUOUS, "never been able to read")
    unreadable_twin.terminate()
    both_say(pb.STATE_PROVISIONAL)

    assert [each.sequence for each in fleet.valid()] == [certificate.sequence]
    assert fleet.rows("SELECT sum(withdrawn) FROM series") == [(0,)]

    with model.open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"new!")
    wait_until(lambda: "model_digest" in fleet.rows("SELECT status_reason FROM records")[0][0])
    wait_until(lambda: not any(each.provisional_context for each in answers()))


def get(channel, query):
    return CertificateServiceStub(channel).Get(query, wait_for_ready=True, timeout=30)
