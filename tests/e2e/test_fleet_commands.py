"""The fleet as ops meet it: processes, and nothing but the command line."""

import json
import shutil
import socket

import pytest

from tests.support.command import DECLARED_TOML, ctxcert, wait_until, write_policy


def test_from_nothing_to_a_certificate_and_through_every_admin_command(real_fleet, scripted, stand_in):
    fleet = real_fleet
    backend = scripted(models=("keep\x1b[2J", "skip"))
    agent = fleet.add_service("agent", "agent")
    address = f"127.0.0.1:{fleet.port}"
    assert ctxcert("aggregator", "init", "--address", address, *fleet.aggregator.where).status == 0
    with fleet.aggregator.config.open("a") as config:
        config.write(f'join_port = {fleet.join_port}\nlevel = "quick"\n')
    fleet.start_aggregator()
    assert "Applied" in fleet.command("policy", "apply", write_policy(fleet.folder)).stdout
    token = fleet.command("token", "create", "--name", "gpu-1").stdout

    joined = ctxcert("agent", "join", token, "--url", backend.url, *agent.where, env={"PATH": str(stand_in.parent)})
    assert f"Joined {address} as gpu-1" in joined.stdout
    assert "skip stays provisional while these are unknown: device_kind" in joined.stdout
    with agent.config.open("a") as config:
        config.write(f'exclude = ["sk*"]\n{DECLARED_TOML}\n[labels]\nrack = "a"\n')
    agent.start()
    wait_until(fleet.valid)

    listed = fleet.command("certs", "list", "--label", "rack=a").stdout.splitlines()
    assert [line.split()[:7] for line in listed[1:]] == [["1", "gpu-1", "keep?[2J", "test", "valid", "0", "1k"]]
    record = fleet.json("certs", "show", 1)["certificate"]["record"]
    assert record["result_class"] == "RESULT_CLASS_CONTENOX_PRODUCT_PATH"
    assert [each["code"] for each in record["reservations"]] == ["quick", "quality_unchecked"]
    assert "That takes about" in fleet.command("recertify", "--all", "--dry-run").stdout
    checked = fleet.command("policy", "check", write_policy(fleet.folder, {"tiers": [1024, 2048]})).stdout
    assert "1k      to be measured\nNothing was applied" in checked
    doctor = ctxcert("doctor", *agent.where, "--json")
    findings = {each["topic"]: each["level"] for each in json.loads(doctor.stdout)["findings"]}
    assert {findings[topic] for topic in ("config", "contenox", "cell", "aggregator", "tls", "clock")} == {"ok"}

    dana = ["--state-dir", fleet.folder / "dana"]
    admin_token = fleet.command("token", "create", "--role", "admin").stdout
    assert ctxcert("login", admin_token, "--name=dana", *dana).status == 0
    assert ctxcert("nodes", "pause", "gpu-1", *dana).status == 0
    assert ctxcert("certs", "revoke", 1, "--reason", "a fan failed", *dana).status == 0
    assert "That no longer holds. Certificate 1 is revoked: a fan failed" in fleet.command("certs", "show", 1).stdout
    assert "waits: the node is paused" in fleet.command("nodes", "list").stdout
    assert fleet.json("nodes", "remove", "gpu-1")["state"] == "NODE_STATE_REMOVED"
    wait_until(lambda: agent.said("gpu-1 was removed"))
    assert [line.split()[1:3] for line in fleet.command("audit", "--limit", 3).stdout.splitlines()[1:3]] == [
        ["dana", "node.pause"],
        ["dana", "certificate.revoke"],
    ]
    agent.stop()
    assert agent.process.returncode == 0


def test_a_backup_is_restored_and_a_second_aggregator_is_turned_away(fleet):
    fleet.start()
    elsewhere = ["--config", fleet.aggregator.config, "--state-dir", fleet.folder / "elsewhere"]

    assert fleet.command("aggregator", "backup", fleet.folder / "backup.tar.gz").status == 0
    restored = ctxcert("aggregator", "init", "--from-backup", fleet.folder / "backup.tar.gz", *elsewhere)
    second = ctxcert("aggregator", "run", *elsewhere)

    assert "Restored" in restored.stdout
    assert (second.status, "address in use" in second.stderr) == (3, True)


def test_doctor_gives_a_fix_for_each_problem(fleet, scripted):
    fleet.start()
    backend = scripted()
    agent = fleet.agent("a", backend.url, backend="", top='contenox = "/nonexistent/contenox"')
    backend.die()
    fleet.aggregator.stop()
    copy = fleet.folder / "copy"
    shutil.copytree(agent.state, copy)
    (copy / "identity.pem").write_text("torn")
    (fleet.folder / "bad.toml").write_text("backend = 1")

    problems = {}
    for where in (agent.where, ["--config", fleet.folder / "bad.toml", "--state-dir", copy]):
        result = ctxcert("doctor", *where, "--json")
        assert result.status == 1
        problems |= {f["topic"]: f for f in json.loads(result.stdout)["findings"] if f["level"] == "problem"}

    assert {"contenox", "backend", "aggregator", "config", "tls"} <= problems.keys()
    assert all(problem["fix"] for problem in problems.values())
    assert "the nearest is backends" in problems["config"]["text"]


@pytest.mark.long
def test_both_services_tell_systemd_that_they_are_ready_and_alive(real_fleet, scripted):
    fleet = real_fleet
    fleet.start()
    agent = fleet.agent("a", scripted(busy=True).url)
    fleet.aggregator.stop()

    for service in (agent, fleet.aggregator):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind(path := str(fleet.folder / f"{service.kind}.notify"))
            systemd.settimeout(60)
            service.start(NOTIFY_SOCKET=path, WATCHDOG_USEC="100000")
            assert [systemd.recv(100) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["nodes", "list"], 3, "no aggregator is running in"),
        (["recertify"], 2, "pass either --all"),
        (["token", "create", "--ttl", "soon"], 2, "is not a duration"),
        (["login", "ctxcert://127.0.0.1:1/cut-off"], 2, "not a whole join string"),
        (["aggregator", "backup", "/dev/null/backup"], 2, "run `ctxcert aggregator init` first"),
    ],
)
def test_wrong_usage_is_named(folder, arguments, status, words):
    result = ctxcert(*arguments, "--state-dir", folder)

    assert (result.status, result.stdout) == (status, "")
    assert words in result.stderr
