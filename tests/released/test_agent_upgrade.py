"""Real processes of 0.2.0 and of today work in one fleet, so that a fleet can be upgraded a host at a time."""

import signal

import pytest
from google.protobuf.json_format import Parse

from ctxcert.tiers import METHOD
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.bundle_pb2 import Bundle, Dossier
from ctxcert.v1.certificate_pb2 import STATUS_SUPERSEDED
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.version import JUDGE_VERSION
from tests.released.outage import stop_aggregator_during_a_run
from tests.released.recordings import RELEASED_POLICY, ask_client, declared_route, spooled_samples
from tests.support.command import WITH_QUALITY, ctxcert, wait_until, write_policy
from tests.support.fleet_processes import Service, rows

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

PATIENCE_S = 240


def start_released_agent(release, fleet, url, route):
    agent = Service(fleet.folder, "agent", "old")
    fleet.services.append(agent)
    agent.config.write_text(f'check_interval_s = 1\n[[backends]]\nurl = "{url}"\n{route}\n')
    joined = release.ctxcert("agent", "join", fleet.token(), "--name", "old", *agent.where)
    assert joined.status == 0, joined.stderr
    release.start(agent)
    return agent


def start_released_aggregator(release, fleet):
    aggregator = fleet.aggregator
    aggregator.config.write_text(f'address = "127.0.0.1:{fleet.port}"\njoin_port = {fleet.join_port}\n')
    assert release.ctxcert("aggregator", "init", *aggregator.where).status == 0
    release.start(aggregator)
    wait_until(lambda: aggregator.said("aggregator ready"))
    policy = write_policy(fleet.folder, RELEASED_POLICY)
    assert release.ctxcert("policy", "apply", policy, "--state-dir", aggregator.state).status == 0


def wait_for_certified(fleet, after=0):
    def certified():
        return [each for each in fleet.valid() if each.certified_context and each.sequence > after]

    [certificate] = wait_until(certified, PATIENCE_S)
    return certificate


def record_of(fleet, certificate):
    request = admin_pb.GetCertificateRequest(sequence=certificate.sequence)
    return fleet.call("GetCertificate", request).certificate.record


def verified_evidence(fleet, certificate):
    """Exports a record, has `certs verify` accept it, and gives its evidence."""
    export = fleet.folder / "export.json"
    keys = fleet.folder / "keys.pem"
    export.write_text(fleet.command("certs", "export", certificate.sequence).stdout)
    keys.write_text(fleet.command("certs", "keys").stdout)
    verified = ctxcert("certs", "verify", export, "--keys", keys)
    assert verified.status == 0, verified.stderr
    return Dossier.FromString(Parse(export.read_text(), Bundle()).dossier.payload)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_released_agent_earns_a_record_and_is_upgraded_with_samples_in_its_spool(release, fleet, scripted, ending):
    backend = scripted()
    fleet.start()
    agent = start_released_agent(release, fleet, backend.url, "raw = true")
    [first] = wait_until(fleet.valid, PATIENCE_S)
    assert first.provisional_context == 1024
    assert release.has_run("agent/ctxcert_agent/worker")

    stop_aggregator_during_a_run(fleet, agent, backend)
    agent.stop(ending)
    spooled = spooled_samples(agent)
    run = spooled[0].run_id
    unacknowledged = {f"{run}/{sample.index}" for sample in spooled} - fleet.stored()
    assert 0 < len(unacknowledged) < len(spooled)

    fleet.start_aggregator()
    agent.start()
    [second] = wait_until(lambda: [each for each in fleet.valid() if each.sequence > first.sequence], PATIENCE_S)

    stored = fleet.rows(f"SELECT sample FROM samples WHERE run_id = '{run}' ORDER BY position")
    assert [Sample.FromString(data) for (data,) in stored] == spooled
    record = record_of(fleet, second)
    assert record.provisional_context == 1024
    assert record.cell.id == first.cell_id
    assert run not in record.provenance.run_ids
    assert "old_agent" not in [reservation.code for reservation in record.reservations]
    fleet.check_evidence()


def check_that_an_agent_profile_changes_no_answer(release, fleet, agent):
    """Adds a profile of the agent workload, asks the released agent with the released client, and drops it again."""
    before = fleet.command("policy", "show").stdout
    policy = fleet.folder / "shown.toml"
    cache = agent.state / "certificates.pb"
    heard = cache.read_bytes()
    policy.write_text(f"{before}\n[profiles.coding]\n")
    assert fleet.command("policy", "apply", policy).status == 0
    wait_until(lambda: cache.read_bytes() != heard)
    assert ask_client(release.env, socket=agent.state / "agent.sock")["state"] == "provisional"
    policy.write_text(before)
    assert fleet.command("policy", "apply", policy).status == 0


def test_a_released_agent_is_provisional_until_it_is_upgraded_and_released_readers_believe_both(
    release, fleet, scripted, stand_in
):
    fleet.start(config="", policy=WITH_QUALITY)
    agent = start_released_agent(release, fleet, scripted().url, declared_route(stand_in))
    [provisional] = wait_until(lambda: [each for each in fleet.valid() if each.sequence == 2], PATIENCE_S)  # 1 is quick
    [reservation] = record_of(fleet, provisional).reservations
    assert (provisional.certified_context, provisional.provisional_context) == (0, 1024)
    assert reservation.code == "old_agent"
    assert "upgrade the agent" in reservation.sentence
    assert {sample.method for sample in verified_evidence(fleet, provisional).samples} == {0}
    wait_until(lambda: "old_agent" in ask_client(release.env, socket=agent.state / "agent.sock")["reason"])
    check_that_an_agent_profile_changes_no_answer(release, fleet, agent)

    agent.stop()
    agent.start()
    certificate = wait_for_certified(fleet)
    assert certificate.cell_id == provisional.cell_id
    assert {sample.method for sample in verified_evidence(fleet, certificate).samples} == {METHOD}
    fleet.check_evidence()

    login = fleet.folder / "login"
    keys = fleet.folder / "keys.pem"
    token = fleet.json("token", "create", "--role", "reader")["join_string"]
    assert release.ctxcert("login", token, "--name", "picker", "--state-dir", login).status == 0
    keys.write_text(release.ctxcert("certs", "keys", "--state-dir", login).stdout)
    from_aggregator = ask_client(release.env, identity=login, node="old", keys=keys)

    assert from_aggregator["module"].startswith(str(release.folder))
    assert (from_aggregator["tokens"], from_aggregator["sequence"]) == (1024, certificate.sequence)
    assert from_aggregator["picked"] == ["scripted"]
    wait_until(lambda: ask_client({}, socket=agent.state / "agent.sock")["tokens"] == 1024)  # today's client
    assert ask_client({}, socket=agent.state / "agent.sock", max_age_s=600)["tokens"] == 1024
    assert ask_client(release.env, socket=agent.state / "agent.sock")["tokens"] == 1024


def test_todays_agent_is_certified_by_a_released_aggregator(release, fleet, scripted, stand_in):
    start_released_aggregator(release, fleet)

    agent = fleet.agent("new", scripted().url, declared_route(stand_in), interval_s=1).start()

    assert wait_for_certified(fleet).certified_context == 1024
    assert release.has_run("aggregator/ctxcert_aggregator/server")
    wait_until(lambda: ask_client(release.env, socket=agent.state / "agent.sock")["tokens"] == 1024)
    assert ask_client({}, socket=agent.state / "agent.sock", max_age_s=600)["state"] == "outdated"
    pick = ("pick", "--state-dir", fleet.aggregator.state)
    assert ctxcert(*pick).status == 0
    for_two = ctxcert(*pick, "--node", "new", "--users", 2)
    assert (for_two.status, "it is for one user, not 2" in for_two.stdout) == (1, True)
    assert "the aggregator is too old" in ctxcert("policy", "show", "--state-dir", fleet.aggregator.state).stderr


@pytest.fixture
def released_fleet(release, fleet, scripted, stand_in):
    """Gives the backend, agent and certificate of a fleet of 0.2.0. Its aggregator is stopped for the upgrade."""
    backend = scripted()
    start_released_aggregator(release, fleet)
    agent = start_released_agent(release, fleet, backend.url, declared_route(stand_in))
    certificate = wait_for_certified(fleet)
    fleet.aggregator.stop()
    # The release cannot state a least time under load, and applying a policy that does would end the record.
    [(stored,)] = fleet.rows("SELECT profile FROM profiles")
    profile = Profile.FromString(stored)
    profile.least_load_s = 0
    rows(fleet.aggregator.state / "ctxcert.db", "UPDATE profiles SET profile = ?", profile.SerializeToString())
    return backend, agent, certificate


def test_a_fleet_is_upgraded_and_never_loses_its_certificate(fleet, released_fleet):
    backend, agent, old = released_fleet
    turns_before = len(backend.turns)

    fleet.start_aggregator()
    wait_until(lambda: fleet.waits("old", f"Certificate {old.sequence} was measured again and is kept"), PATIENCE_S)
    assert len(backend.turns) > turns_before
    assert [(each.sequence, each.certified_context) for each in fleet.valid()] == [(old.sequence, 1024)]
    assert verified_evidence(fleet, old).samples

    agent.stop()
    agent.start()
    new = wait_for_certified(fleet, after=old.sequence)

    assert (new.sequence, new.cell_id, new.certified_context) == (old.sequence + 1, old.cell_id, 1024)
    assert fleet.rows(f"SELECT status FROM records WHERE sequence = {old.sequence}") == [(STATUS_SUPERSEDED,)]
    assert record_of(fleet, new).provenance.judge_version == JUDGE_VERSION
    assert {sample.method for sample in verified_evidence(fleet, new).samples} == {METHOD}


def test_a_released_agents_new_evidence_ends_its_certificate(fleet, released_fleet):
    backend, _, old = released_fleet
    backend.script.cache = "off"

    fleet.start_aggregator()

    [new] = wait_until(lambda: [each for each in fleet.valid() if each.sequence > old.sequence], PATIENCE_S)
    assert (new.certified_context, new.provisional_context) == (0, 0)
    assert "warm_state" in record_of(fleet, new).tiers[0].failed_gates
