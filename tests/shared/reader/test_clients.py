"""Both clients, against a server that says whatever the test wants."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import grpc
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf.json_format import ParseDict

import ctxcert
from ctxcert.messages import label
from ctxcert.trust import signing
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED
from ctxcert.v1.certificate_service_pb2 import PickResponse
from ctxcert.v1.certificate_service_pb2_grpc import (
    CertificateServiceServicer,
    add_CertificateServiceServicer_to_server,
)
from ctxcert.v1.envelope_pb2 import Envelope
from ctxcert_cli.commands.pick import pick
from tests.support.reader_fixtures import CLIENTS, go
from tests.support.signed_records import KEY, answer, public, record
from tests.support.tools import need


class Server(CertificateServiceServicer):
    def Get(self, request, context):
        return self.says

    Pick = Get


@pytest.fixture
def server(folder):
    servicer, running = Server(), grpc.server(ThreadPoolExecutor(1))
    servicer.socket = folder / "agent.sock"
    (folder / "keys.pem").write_text(signing.keys_pem([public()]))
    add_CertificateServiceServicer_to_server(servicer, running)
    running.add_insecure_port(f"unix:{servicer.socket}")
    running.start()
    yield servicer
    running.stop(0).wait()


@pytest.fixture
def told(server, reader, folder):
    """Each call is a new client, so only the file remembers."""

    def ask(says, **options):
        server.says = says
        return reader(socket=server.socket, memory=folder / "seen.json", **options)

    return ask


def test_the_figures_come_from_the_signed_record_and_not_from_beside_it(told):
    boastful = answer(record())
    boastful.certified_context, boastful.warm.first_output_ms.p95 = 131072, 1

    got = told(boastful, digest="SHA256:00", node="a", profile="agentic")

    assert (got.tokens, got.state, got.latency) == (8192, "certified", "first output in 1000 ms warm, 1000 ms cold")


def test_warm_and_cold_are_those_of_the_certified_tier(told):
    slow_start = record()
    slow_start.tiers[1].cold.first_output_ms.p95 = 19_900

    assert told(answer(slow_start)).latency == "first output in 1000 ms warm, 19900 ms cold"


def test_a_changed_byte_is_refused(told):
    changed = answer(record())
    changed.envelope.payload = changed.envelope.payload.replace(b"agentic", b"agentiC", 1)

    got = told(changed)

    assert (got.tokens, got.state, "changed after signing" in got.reason) == (0, "untrusted", True)


def test_an_unknown_key_is_refused_even_under_a_known_id_or_with_its_own_endorsement(told):
    stranger = Ed25519PrivateKey.generate()
    forged = answer(record(), stranger)
    forged.endorsements.append(signing.sign(stranger, signing.KEY_TYPE, public(stranger).public_key))
    assert "unknown key" in told(forged).reason

    forged.envelope.signatures[0].keyid = signing.key_id(public().public_key)
    assert told(forged)[:2] == (0, "untrusted")


def test_trust_passes_along_a_chain_of_rotations(told):
    second, third = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    rotated = answer(record(), third)
    for old, new in ((KEY, second), (second, third)):
        rotated.endorsements.append(signing.sign(old, signing.KEY_TYPE, public(new).public_key))

    assert told(rotated).tokens == 8192


def test_a_signed_thing_of_another_type_or_no_envelope_is_refused(told):
    other = answer(record())
    other.envelope.CopyFrom(signing.sign(KEY, signing.DOSSIER_TYPE, other.envelope.payload))
    assert told(other)[:2] == (0, "untrusted")

    other.ClearField("envelope")
    assert told(other)[:2] == (0, "untrusted")


def test_an_expired_record_is_refused_whatever_the_server_says(told):
    assert told(answer(record(lasts=timedelta(seconds=-1))))[:2] == (0, "expired")


@pytest.mark.parametrize("change", [{}, {"driver_version": "2"}], ids=["same cell", "after an upgrade"])
def test_an_older_record_replayed_after_a_downgrade_is_refused(told, change):
    before, after = answer(record(1, tiers=2)), answer(record(2, tiers=1, **change))

    got = [told(each) for each in (before, after, before, after)]

    assert [each[:2] for each in got] == [(8192, "certified"), (4096, "certified"), (0, "untrusted"), got[1][:2]]
    assert "replay" in got[2].reason


def test_a_record_that_was_seen_revoked_never_counts_again(told):
    assert told(answer(record(), status=STATUS_REVOKED))[:2] == (0, "revoked")
    assert told(answer(record()))[:2] == (0, "untrusted")
    assert told(answer(record(2))).tokens == 8192


def test_the_two_clients_can_share_one_memory(server, python_reader, go_reader, folder):
    for first, second in ((python_reader, go_reader), (go_reader, python_reader)):
        where = {"socket": server.socket, "memory": folder / f"{id(first)}.json"}
        server.says = answer(record(2, tiers=1, driver_version="2"))
        assert first(**where).tokens == 4096
        server.says = answer(record(1))
        assert second(**where).state == "untrusted"


@pytest.mark.parametrize("asked", [{"digest": "ff"}, {"backend": "modeld"}, {"node": "b"}, {"profile": "interactive"}])
def test_a_good_record_of_something_else_is_refused(told, asked):
    got = told(answer(record()), **asked)

    assert (got.tokens, got.state, "about another" in got.reason) == (0, "untrusted", True)


def test_a_provisional_record_offered_as_certified_is_refused(told):
    provisional = record()
    provisional.certified_context, provisional.provisional_context = 0, 8192
    offered = answer(provisional)
    offered.state, offered.certified_context = pb.STATE_CERTIFIED, 8192

    assert told(offered)[:2] == (0, "untrusted")


def test_every_other_state_gives_0_and_the_reason(told):
    for state in [*set(pb.State.values()) - {pb.STATE_CERTIFIED}, 99]:
        given = answer(record())
        given.state, given.reason = state, "Because."
        assert told(given)[:3] == (0, label(pb.State, state % 99), "Because.")


def test_trouble_on_this_host_gives_0_and_names_the_cause(told, reader, folder):
    (folder / "seen.json").write_text("{")
    assert "seen.json is damaged" in told(answer(record())).reason
    assert "missing.pem" in told(answer(record()), keys=folder / "missing.pem").reason
    assert reader(socket=folder / "nobody.sock")[:2] == (0, "unavailable")


def test_the_deadline_ends_a_call_that_gets_no_answer(folder):
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(folder / "s"))
        silent.listen()
        advice = ctxcert.Client(socket=folder / "s", timeout_s=0.05).context("00", backend="modeld")

    assert (advice.tokens, advice.state, "Deadline" in advice.reason) == (0, "unavailable", True)


def test_one_client_remembers_without_a_file_and_picks_only_what_verifies(server):
    client, forged = (
        ctxcert.Client(socket=server.socket),
        answer(record(9, model_name="f"), Ed25519PrivateKey.generate()),
    )
    twins = [answer(record(5, slots=2)), answer(record(4))]
    server.says = PickResponse(serving=[forged, *twins, answer(record(3, tiers=1, model_name="small"))])

    choice = client.pick(8192)

    assert [each.record.sequence for each in choice.serving] == [5, 4]
    assert [(each.model, each.state) for each in choice.others] == [("f", "untrusted"), ("small", "certified")]
    server.says = answer(record(2))
    assert client.context("00", backend="llama-server").state == "untrusted"


def test_pick_prints_only_signed_figures(server, folder):
    boastful, forged = answer(record()), answer(record(2, model_name="f"), Ed25519PrivateKey.generate())
    boastful.certified_context = boastful.warm_context = 131072
    server.says = PickResponse(serving=[forged, boastful])

    printed = CliRunner().invoke(pick, ["--socket", server.socket, "--keys", folder / "keys.pem", "--json"]).stdout

    [serving], [refused] = (json.loads(printed)[group] for group in ("serving", "others"))
    assert (serving["certified_context"], serving["warm_context"]) == (8192, 8192)
    assert (refused["state"], refused["certified_context"]) == ("STATE_UNTRUSTED", 0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ctxcert.Client(identity="login", node="a"), "keys"),
        (lambda: ctxcert.Client().context("00", backend=""), "backend"),
        (lambda: ctxcert.Client().context("llama3", backend="modeld"), "in hex"),
        (lambda: ctxcert.Client().context("00", backend="modeld", facts={"kv": "f16"}), "nearest"),
    ],
)
def test_a_malformed_question_raises(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_the_specifications_vector():
    """It is signed with ECDSA, which DSSE leaves to its users. All else is the path that a record takes."""
    vector = json.loads((CLIENTS / "go" / "testdata" / "dsse_vector.json").read_text())
    envelope = ParseDict(vector["envelope"], Envelope())
    key = ec.EllipticCurvePublicNumbers(vector["x"], vector["y"], ec.SECP256R1()).public_key()

    def verify(raw, message):
        signature = utils.encode_dss_signature(int.from_bytes(raw[:32]), int.from_bytes(raw[32:]))
        key.verify(signature, message, ec.ECDSA(hashes.SHA256()))

    assert signing.signed_bytes(envelope) == vector["encoding"].encode()
    assert signing.is_signed(envelope, [verify])
    envelope.payload += b"!"
    assert not signing.is_signed(envelope, [verify])


def test_the_go_modules_own_tests_pass():
    go("test", "-vet=all", ".")

    assert subprocess.check_output([need("gofmt"), "-l", "."], cwd=CLIENTS / "go") == b""
