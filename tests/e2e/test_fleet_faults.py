"""A fleet through crashes, cuts and full disks. benchmarks/fleet_faults.py does this at random, for longer."""

import contextlib
import json
import os
import shutil
import signal
import threading

import pytest

from ctxcert.v1.admin_service_pb2 import ListAuditRequest
from tests.support.command import ctxcert, wait_until
from tests.support.disk import small_disk
from tests.support.network import Relay

pytestmark = pytest.mark.long


class Gate:
    """Holds the backend at one turn, so that a fault strikes in mid-run on any machine."""

    def __init__(self, number):
        self.number = number
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, turn):
        if turn.number == self.number:
            self.reached.set()
            self.opened.wait(60)


def spooled(agent):
    return len(list((agent.state / "spool").glob("*.pb")))


def in_mid_run(fleet, scripted, **agent):
    gate = Gate(3)
    backend = scripted(on_turn=gate)
    started = fleet.agent("a", backend.url, **agent).start()
    assert gate.reached.wait(60)
    wait_until(lambda: len(fleet.stored()) == 3)
    return started, backend, gate


def evidence_of_certificate(fleet):
    [certificate] = wait_until(fleet.valid)
    assert certificate.provisional_context == 1024
    fleet.check_evidence()
    return set(fleet.json("certs", "show", certificate.sequence)["certificate"]["record"]["provenance"]["sample_ids"])


def test_a_killed_agent_leaves_no_child_keeps_its_samples_and_restores_the_server(real_fleet, scripted, stand_in):
    fleet = real_fleet
    always = '[[windows]]\nstart = "00:00"\nend = "24:00"\ntimezone = "UTC"'
    fleet.start(f'level = "quick"\n{always}')
    drained = fleet.folder / "drained"
    commands = f'drain = ["touch", "{drained}"]\nrestore = ["rm", "{drained}"]'
    agent, _, gate = in_mid_run(fleet, scripted, backend=commands, top=f'contenox = "{stand_in}"')
    acknowledged = fleet.stored()
    config = agent.config.read_text()

    agent.stop(signal.SIGKILL)
    gate.opened.set()
    assert drained.exists()
    agent.config.write_text("even a broken config")
    assert ctxcert("agent", "run", *agent.where).status == 2
    assert not drained.exists()
    agent.config.write_text(config)
    agent.start()

    assert acknowledged < evidence_of_certificate(fleet)
    agent.stop()
    assert not drained.exists()


@pytest.mark.parametrize("fault", ["killed aggregator", "cut network"])
def test_what_is_measured_while_the_aggregator_is_away_arrives_once(real_fleet, scripted, fault):
    fleet = real_fleet
    fleet.start()
    with contextlib.closing(Relay(fleet.port)) as relay:
        agent, backend, gate = in_mid_run(fleet, scripted, top=f'aggregator = "{relay.address}"')

        if fault == "cut network":
            relay.cut()
        else:
            fleet.aggregator.stop(signal.SIGKILL)
        gate.opened.set()
        wait_until(lambda: agent.said("run ended"))
        assert spooled(agent) > len(fleet.stored()) == 3
        if fault == "cut network":
            agent.stop(signal.SIGKILL)  # so that only the disk has them
            relay.is_cut = False
            agent.start()
        else:
            fleet.start_aggregator()

        assert len(evidence_of_certificate(fleet)) == len(backend.turns)
        wait_until(lambda: not spooled(agent))


@pytest.mark.parametrize("whose", ["a", "aggregator"])
def test_a_full_disk_stops_the_work_and_loses_nothing(fleet, scripted, whose):
    with contextlib.ExitStack() as stack:
        try:
            fill, free = stack.enter_context(small_disk(fleet.folder / whose))
        except PermissionError:
            pytest.skip("needs root, to mount a small file system")
        fleet.start()
        agent, backend, gate = in_mid_run(fleet, scripted)

        fill()
        gate.opened.set()
        if whose == "a":
            wait_until(lambda: fleet.waits("a", "the spool is full"))
        else:
            wait_until(lambda: agent.said("disk is full"))
        assert not fleet.certificates()
        free()

        used = evidence_of_certificate(fleet)
        assert used == fleet.stored()
        in_flight = 1 if whose == "a" else 0  # the turn that was under way when the agent stopped
        assert len(backend.turns) - len(used) <= in_flight


def test_a_busy_backend_is_left_alone_and_a_run_yields_to_a_user(fleet, scripted):
    fleet.start()
    backend = scripted(busy=True)
    backend.script.on_turn = lambda turn: setattr(backend.script, "busy", turn.number == 2)
    agent = fleet.agent("a", backend.url).start()
    wait_until(lambda: agent.said("llama-server is in use") >= 2)
    assert not backend.turns

    backend.script.busy = False
    wait_until(lambda: agent.said("the backend was serving another client"))
    assert len(backend.turns) == 3
    backend.script.busy = False

    assert len(evidence_of_certificate(fleet)) == len(backend.turns)


def test_identities_renew_themselves_and_a_copied_state_directory_is_refused(fleet, scripted):
    fleet.start(f"identity_days = {20 / 86400}")
    agent = fleet.agent("a", scripted(busy=True).url).start()
    wait_until(lambda: agent.said('"connected"'))
    copy = fleet.agent("copy", scripted(busy=True).url)
    first = (agent.state / "identity.pem").read_bytes()
    shutil.copytree(agent.state, copy.state, dirs_exist_ok=True, ignore=shutil.ignore_patterns("spool", "*.sock"))

    wait_until(lambda: agent.said('"connected"') >= 2)
    copy.start()
    wait_until(lambda: copy.said("another agent is connected as a"))
    copy.stop()

    assert (agent.state / "identity.pem").read_bytes() != first
    actions = {entry.action for entry in fleet.call("ListAudit", ListAuditRequest(limit=100, node="a")).entries}
    assert {"identity.renew", "node.copy_refused"} <= actions
    lineage = json.loads((copy.state / "node.json").read_text())
    if lineage["machine"]:
        (copy.state / "node.json").write_text(json.dumps(lineage | {"machine": os.urandom(32).hex()}))
        assert "was copied from a, which is another machine" in ctxcert("agent", "run", *copy.where).stderr
