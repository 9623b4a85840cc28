"""Today's ctxcert opens every file that the release wrote, and finds in it what the release put there."""

import base64
import json
import shutil
import tomllib
from datetime import timedelta

import pytest
from google.protobuf.json_format import MessageToDict, Parse, ParseDict

from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import certificate_pb2
from ctxcert.v1.bundle_pb2 import Bundle, Dossier
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import Sample
from tests.released import internals
from tests.released.recordings import (
    RELEASE,
    RELEASED_POLICY,
    RecordedFleet,
    ask_client,
    clock_after,
    restore_state,
    spooled_samples,
)
from tests.support.command import ctxcert, wait_until, write_policy
from tests.support.fleet_processes import rows

DATABASES = ["sqlite", pytest.param("postgres", marks=pytest.mark.long)]
CERTIFIED = 4  # the number of gpu-1's valid record
NORMALISED = {
    "22:30": "22:30:00",
    "06:00": "06:00:00",
    "/home/dana/.contenox/modeld.lease": "file:///home/dana/.contenox/modeld.lease",
}


def restore_fleet(request, folder):
    database = None
    if request.param == "postgres":
        database = request.getfixturevalue("postgres").new_database()
    return RecordedFleet(RELEASE, folder, database)


def read_store(location):
    """Reads a store as the release laid it out. Today's code must not have opened it yet."""
    records = rows(location, "SELECT sequence, record FROM records")
    samples = rows(location, "SELECT run_id, position, sample FROM samples")
    return {
        "records": {number: bytes(data) for number, data in records},
        "samples": {f"{run}/{index}": Sample.FromString(data) for run, index, data in samples},
        "audit": rows(location, "SELECT sequence, at_ms, actor, action, node, detail FROM audit ORDER BY sequence"),
        "tokens": [token for (token,) in rows(location, "SELECT id FROM tokens")],
    }


def samples_in(bundle):
    dossier = Dossier.FromString(bundle.dossier.payload)
    return {f"{sample.run_id}/{sample.index}": sample for sample in dossier.samples}


@pytest.fixture(scope="module", params=DATABASES)
def fleet(request, new_folder):
    """Today's aggregator on a recorded store. Its tests share it, and change no node or record."""
    with restore_fleet(request, new_folder()) as restored:
        restored.recorded = read_store(restored.database or restored.aggregator.state / "ctxcert.db")
        restored.start_aggregator()
        yield restored


@pytest.fixture(params=DATABASES)
def stopped_fleet(request, new_folder):
    with restore_fleet(request, new_folder()) as restored:
        yield restored


@pytest.fixture
def certify_state(new_folder):
    return restore_state(RELEASE / "certify" / "state", new_folder() / "state")


def test_certifys_record_is_the_one_that_it_printed(shell, certify_state):
    printed = Parse((RELEASE / "certify" / "printed.json").read_text(), Record())

    report = json.loads(shell.output("report", "--format", "json", "--state-dir", certify_state))
    picked = shell.json("pick", "--node", "laptop", "--state-dir", certify_state)

    assert ParseDict(report["certificate"]["record"], Record()) == printed
    assert report["standing"] == "certified"
    assert [(each["model"], each["certified_context"]) for each in picked["serving"]] == [("scripted", 1024)]


def test_certifys_store_exports_every_sample_and_they_lead_to_the_same_verdict(shell, certify_state, tmp_path):
    recorded = read_store(certify_state / "ctxcert.db")
    export = tmp_path / "export.json"
    keys = tmp_path / "keys.pem"

    export.write_text(shell.output("certs", "export", 1, "--state-dir", certify_state))
    keys.write_text(shell.output("certs", "keys", "--state-dir", certify_state))

    bundle = Parse(export.read_text(), Bundle())
    assert bundle.record.payload == recorded["records"][1]
    assert samples_in(bundle) == recorded["samples"]
    assert shell.run("certs", "verify", export, "--keys", keys).status == 0


@pytest.mark.long
def test_certify_adds_to_its_store(shell, certify_state, scripted, tmp_path):
    route = ["--url", scripted().url, "--raw", "--level", "quick"]
    files = ["--policy", write_policy(tmp_path), "--state-dir", certify_state]

    record = ctxcert("certify", *route, *files, "--json", env=clock_after(RELEASE)).record

    previous = json.loads(shell.output("report", "previous", "--format", "json", "--state-dir", certify_state))
    assert record["sequence"] == 2
    assert previous["certificate"]["record"]["sequence"] == 1


def test_every_record_is_served_with_its_status(fleet):
    statuses = {}
    for number, data in fleet.recorded["records"].items():
        certificate = fleet.call("GetCertificate", admin_pb.GetCertificateRequest(sequence=number)).certificate
        assert certificate.record == Record.FromString(data)
        statuses[number] = (certificate.status, certificate.status_reason, certificate.certified_context)

    assert statuses == {
        1: (certificate_pb2.STATUS_STALE, "the cell changed: backend_version", 0),
        2: (certificate_pb2.STATUS_REVOKED, "a fan has failed", 0),
        3: (certificate_pb2.STATUS_SUPERSEDED, "replaced by 4", 0),
        CERTIFIED: (certificate_pb2.STATUS_VALID, "", 1024),
    }


def test_every_record_is_exported_with_its_samples_and_judged_alike(fleet, shell, tmp_path):
    """Records 1 and 2 carry the signature of the key from before the rotation."""
    export = tmp_path / "export.json"
    exported = {}
    for number, data in fleet.recorded["records"].items():
        export.write_text(shell.output("certs", "export", number, "--state-dir", fleet.aggregator.state))
        bundle = Parse(export.read_text(), Bundle())
        exported |= samples_in(bundle)
        verified = shell.run("certs", "verify", export, "--keys", fleet.recording / "keys.pem")

        assert bundle.record.payload == data
        assert "same verdict" in verified.stdout, verified.stderr
        assert verified.status == (0 if number == CERTIFIED else 1)

    open_run = json.loads((fleet.recording / "agent" / "spool" / "run.json").read_text())["run_id"]
    assert exported == {key: sample for key, sample in fleet.recorded["samples"].items() if sample.run_id != open_run}


def test_the_nodes_keep_their_states_and_jobs(fleet, shell):
    listed = shell.json("nodes", "list", "--all", "--state-dir", fleet.aggregator.state)

    nodes = {}
    for node in listed["nodes"]:
        jobs = [(job["model"], job["latency_tier"], job["cause"]) for job in node["jobs"]]
        nodes[node["name"]] = (node["role"], node["state"], node["version"], node["labels"], node["cells"], jobs)

    assert nodes == {
        "gpu-1": ("ROLE_AGENT", "NODE_STATE_ACTIVE", "0.2.0", {"rack": "r1"}, 1, [("scripted", "test", "requested")]),
        "gpu-2": ("ROLE_AGENT", "NODE_STATE_PAUSED", "0.2.0", {}, 1, [("scripted", "test", "stale")]),
        "gpu-3": ("ROLE_AGENT", "NODE_STATE_REMOVED", "0.2.0", {}, 0, []),
        "picker": ("ROLE_READER", "NODE_STATE_ACTIVE", "", {}, 0, []),
    }


def test_the_audit_log_is_whole(fleet):
    entries = fleet.call("ListAudit", admin_pb.ListAuditRequest(limit=1000)).entries

    read = [(e.sequence, e.at.ToMilliseconds(), e.actor, e.action, e.node, e.detail) for e in entries]
    assert read[: len(fleet.recorded["audit"])] == fleet.recorded["audit"]


def test_every_token_is_known(fleet):
    recorded = fleet.recorded["tokens"]

    revoked = [fleet.call("RevokeToken", admin_pb.RevokeTokenRequest(id=token)).id for token in recorded]

    assert revoked == recorded != []


def test_the_stored_profile_is_the_one_that_was_applied(fleet, shell, tmp_path):
    def changes(policy):
        file = write_policy(tmp_path, policy)
        return shell.json("policy", "check", file, "--state-dir", fleet.aggregator.state)["changes"]

    assert changes(RELEASED_POLICY) == []
    assert changes(RELEASED_POLICY | {"seed": 2}) != []


def test_a_reader_keeps_its_identity_keys_and_memory(fleet, shell, tmp_path):
    login = fleet.recorded_login()
    keys = fleet.recording / "keys.pem"
    memory = tmp_path / "memory.json"
    shutil.copy(fleet.recording / "memory.json", memory)
    floors = json.loads(memory.read_text())

    def ask():
        return ask_client(fleet.clock, identity=login, node="gpu-1", keys=keys, memory=memory)

    assert shell.output("certs", "keys", "--state-dir", login) == keys.read_text()
    advice = ask()
    assert (advice["tokens"], advice["sequence"]) == (1024, CERTIFIED), advice["reason"]
    assert json.loads(memory.read_text()) == floors

    # Raised under the same names, the floors must make the record a replay.
    memory.write_text(json.dumps(dict.fromkeys(floors, CERTIFIED + 1)))
    assert ask()["tokens"] == 0


def test_an_agent_serves_its_cache_and_then_delivers_its_spool(stopped_fleet, scripted, stand_in):
    """The backend is the recorded one, so its cell must get the same id."""
    fleet = stopped_fleet
    backend = scripted(busy=True)  # so that no new run takes samples
    agent = fleet.recorded_agent(backend.url, stand_in)
    spooled = spooled_samples(agent)
    run = spooled[0].run_id

    def stored():
        found = fleet.rows(f"SELECT sample FROM samples WHERE run_id = '{run}' ORDER BY position")
        return [Sample.FromString(data) for (data,) in found]

    def ending():
        [(data,)] = fleet.rows(f"SELECT ending FROM runs WHERE id = '{run}'")
        return data

    assert 0 < len(stored()) < len(spooled)

    agent.start(**fleet.clock)
    wait_until(lambda: (agent.state / "agent.sock").exists())
    advice = ask_client(fleet.clock, socket=agent.state / "agent.sock")
    assert (advice["tokens"], advice["sequence"]) == (1024, CERTIFIED), advice["reason"]

    agent.stop()  # sooner than waiting out its back-off
    fleet.start_aggregator()
    agent.start(**fleet.clock)
    end = RunEnd.FromString(wait_until(ending, 120))
    assert end.agent_died
    assert not end.HasField("error")
    assert stored() == spooled
    assert [each.sequence for each in fleet.valid()] == [CERTIFIED]


@pytest.mark.parametrize("recording", ["sqlite", "postgres"])
def test_an_export_verifies_and_reads_as_a_report(shell, recording):
    export = RELEASE / recording / "export.json"
    record = Record.FromString(base64.b64decode(json.loads(export.read_text())["record"]["payload"]))

    verified = shell.run("certs", "verify", export, "--keys", RELEASE / recording / "keys.pem")
    report = json.loads(shell.output("report", export, "--format", "json"))

    assert verified.status == 0, verified.stderr
    assert ParseDict(report["certificate"]["record"], Record()) == record


def test_an_export_is_refused_with_another_fleets_keys(shell):
    verified = shell.run("certs", "verify", RELEASE / "sqlite/export.json", "--keys", RELEASE / "postgres/keys.pem")

    assert (verified.status, verified.stdout) == (1, "")


def test_an_export_has_expired_a_year_later():
    files = [RELEASE / "sqlite/export.json", "--keys", RELEASE / "sqlite/keys.pem"]

    verified = ctxcert("certs", "verify", *files, env=clock_after(RELEASE, timedelta(days=365)))

    assert verified.status == 1
    assert "expired" in verified.stderr


@pytest.mark.parametrize("name", ["agent.toml", "aggregator.toml"])
def test_every_value_in_a_config_file_is_read(name):
    path = RELEASE / "config" / name
    text = path.read_text()
    for written, read in NORMALISED.items():
        text = text.replace(f'"{written}"', f'"{read}"')

    config = internals.load_toml(path, internals.CONFIG_MODELS[name])

    assert config.model_dump(mode="json", by_alias=True, exclude_unset=True) == tomllib.loads(text)


def test_every_value_in_a_policy_file_is_read():
    loaded = internals.load_policy(RELEASE / "config" / "policy.toml")

    profiles = {name: MessageToDict(each, preserving_proto_field_name=True) for name, each in loaded.items()}
    assert profiles == {
        "review": {
            "name": "review",
            "tiers": [2048, 4096, 32768],
            "workload": {"output_tokens": 128, "suffix_tokens": 64, "history_turns": 3, "seed": 7},
            "decode_ms_per_token": 80,
            "cold": {"first_output_ms": 90_000, "turn_ms": 110_000},
            "warm": {"first_output_ms": 5000, "turn_ms": 25_000},
            "quality": {"floor": 0.5, "keep": 0.75},
            "untimed_limit_ms": 600_000,
        },
        "interactive": {
            "name": "interactive",
            "tiers": [8192],
            "workload": {"output_tokens": 256, "suffix_tokens": 256, "history_turns": 4, "seed": 1},
            "decode_ms_per_token": 50,
            "cold": {"first_output_ms": 30_000, "turn_ms": 45_000},
            "warm": {"first_output_ms": 2000, "turn_ms": 15_000},
            "quality": {"floor": 0.6, "keep": 0.85},
            "untimed_limit_ms": 1_800_000,
        },
    }
