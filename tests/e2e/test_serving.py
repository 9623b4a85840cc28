"""A fleet of processes: from a first measurement to what modeld would be told, through an outage and a revocation."""

import json
import subprocess

import grpc
import pytest

from ctxcert.rpc.constants import SERVER_NAME
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.certificate_service_pb2 import WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.identity_service_pb2 import ROLE_READER
from tests.support.command import DECLARED_TOML, WITH_QUALITY, ctxcert, wait_until
from tests.support.network import free_port
from tests.support.tools import need


def grpcurl(target, *arguments, query=None):
    data = ["-d", json.dumps(query)] if query is not None else []
    return subprocess.check_output([need("grpcurl"), "-max-time", "20", *data, *target, *arguments], text=True)


def grpcurl_finds_1k(target):
    assert "ctxcert.v1.CertificateService" in grpcurl(target, "list").split()
    assert json.loads(grpcurl(target, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    got = json.loads(grpcurl(target, "ctxcert.v1.CertificateService/Get", query={"node": "a", "model_digest": "00"}))
    assert (got["state"], got["certified_context"], got["chain_digest"][:7]) == ("STATE_CERTIFIED", 1024, "sha256:")


def watch_until(stream, state):
    return next(update for update in stream if update.answers[0].state == state)


@pytest.mark.long
def test_from_measurement_to_the_readers(fleet, scripted, stand_in, request, subtests):
    fleet.start(config="", policy=WITH_QUALITY)
    backend = scripted()
    agent = fleet.agent("a", backend.url, backend=f'contenox = "{stand_in}"\n{DECLARED_TOML}', interval_s=1).start()
    login = fleet.folder / "login"
    keys = fleet.folder / "keys.pem"
    socket = agent.state / "agent.sock"
    token = fleet.call("CreateToken", admin_pb.CreateTokenRequest(role=ROLE_READER, uses=1, lifetime_s=600))
    assert ctxcert("login", token.join_string, "--state-dir", login).status == 0
    keys.write_text(ctxcert("certs", "keys", "--state-dir", login).stdout)
    [certificate] = wait_until(lambda: [each for each in fleet.valid() if each.certified_context], 200)
    assert fleet.rows("SELECT provisional_context, certified_context FROM records ORDER BY sequence") == [
        (1024, 0),
        (0, 1024),
    ]
    fleet.check_evidence()
    fleet.call("SetNodeState", admin_pb.SetNodeStateRequest(name="a", state=admin_pb.NODE_STATE_PAUSED))
    assert fleet.command("certs", "rotate-key").status == 0
    assert fleet.command("certs", "export", certificate.sequence, "--output", fleet.folder / "b.json").status == 0

    def readers_get(tokens, state, **where):
        for name in ("python_reader", "go_reader"):
            with subtests.test(name, state=state):
                assert request.getfixturevalue(name)(keys=keys, **where)[:2] == (tokens, state)

    (login / "address").write_text(f"127.0.0.1:{free_port()}\n127.0.0.1:{fleet.port}\n")  # the first is down
    readers_get(1024, "certified", identity=login, node="a")
    with subtests.test("grpcurl on the aggregator"):
        tls = ["-cacert", login / "ca.pem", "-cert", login / "identity.pem", "-key", login / "identity.pem"]
        grpcurl_finds_1k([*tls, "-servername", SERVER_NAME, f"127.0.0.1:{fleet.port}"])
    assert "scripted  llama-server  1k" in ctxcert("pick", "--node", "a", "--state-dir", login).stdout

    fleet.aggregator.stop()
    agent.stop()
    agent.start()
    wait_until(lambda: agent.said("serving certificates") == 2)
    assert "Certified for 1k" in ctxcert("certs", "verify", fleet.folder / "b.json", "--keys", keys).stdout
    assert "--ctx-size 1024 --parallel 1" in ctxcert("pick", "--context=1k", "--settings", "--socket", socket).stdout
    readers_get(0, "unavailable", identity=login, node="a")
    readers_get(1024, "certified", socket=socket)
    with subtests.test("grpcurl on the agent"):
        grpcurl_finds_1k(["-plaintext", f"unix://{socket}"])

    with grpc.insecure_channel(f"unix:{socket}") as channel:
        stream = CertificateServiceStub(channel).Watch(WatchRequest(), timeout=200)
        backend.script.build = "b2"
        assert "backend_version" in watch_until(stream, pb.STATE_STALE).answers[0].reason
        readers_get(0, "stale", socket=socket)
        backend.script.build = "b1"
        watch_until(stream, pb.STATE_CERTIFIED)

        fleet.start_aggregator()
        wait_until(lambda: fleet.node("a").connected, 90)
        fleet.call("RevokeCertificate", admin_pb.RevokeCertificateRequest(sequence=certificate.sequence, reason="fan"))
        assert watch_until(stream, pb.STATE_REVOKED).ended[0].reason == "fan"
        readers_get(0, "revoked", socket=socket)


@pytest.mark.long
def test_an_agent_that_was_removed_while_it_was_off_stops_serving(fleet, scripted, python_reader):
    fleet.start()
    agent = fleet.agent("a", scripted().url, backend='raw = true\nfacts = { model_digest = "00" }').start()
    wait_until(lambda: python_reader(socket=agent.state / "agent.sock").state == "provisional")
    agent.stop()
    fleet.call("SetNodeState", admin_pb.SetNodeStateRequest(name="a", state=admin_pb.NODE_STATE_REMOVED))

    agent.start()

    wait_until(lambda: python_reader(socket=agent.state / "agent.sock").state == "revoked")
