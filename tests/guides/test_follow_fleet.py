"""The guides for a fleet, followed with the installed package."""

import json
import re
import shutil
import subprocess
import sys
import time

import pytest

from ctxcert import __version__
from tests.guides.pages import ROOT, follow
from tests.released.source import released_source
from tests.support.fleet_processes import rows
from tests.support.tools import need

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def join_string(printed):
    return re.search(r"ctxcert://\S+", printed)[0]


def wait_for(computer, command, is_done):
    """Repeat a command until its output is as wanted. Each try starts a process, so it pauses for long."""
    deadline = time.monotonic() + 600
    while not is_done(computer.run(command)):
        assert time.monotonic() < deadline, f"waited in vain for {command}"
        time.sleep(4)


def wait_for_records(aggregator, count):
    deadline = time.monotonic() + 600
    while len(rows(aggregator.state / "ctxcert.db", "SELECT 1 FROM records")) < count:
        assert time.monotonic() < deadline, "no record came"
        time.sleep(0.5)


def give_go(computer):
    """Give a host a copy of the Go client, and this user's Go settings and caches."""
    shutil.copytree(ROOT / "clients/go", computer.path("/src/ctxcert/clients/go"))
    names = ["GOCACHE", "GOMODCACHE", "GOPATH", "GOENV"]
    computer.env |= json.loads(subprocess.check_output([need("go"), "env", "-json", *names]))


def test_run_a_fleet_read_its_certificates_and_maintain_it(computer, serve):
    """One test, since the later pages start from the first one's certificate."""
    aggregator = computer("aggregator")
    node = computer("agent")
    laptop = computer()
    give_go(node)
    serve(node)

    with follow("run-a-fleet.md") as guide:
        guide.section("Install the package", aggregator)
        node.replacements["ctxcert://..."] = join_string(guide.section("Start the aggregator", aggregator))
        aggregator.run('ctxcert policy apply "$HOST/short.toml"')
        guide.section("Add a host", node)
        wait_for_records(aggregator, 2)
        guide.section("See the first certificate", aggregator)
    assert aggregator.path("/image/etc/systemd/system/ctxcert-aggregator.service").exists()
    assert node.path("/image/etc/systemd/system/ctxcert-agent.service").exists()

    node.replacements["/run/ctxcert"] = str(node.state)
    with follow("read-certificates.md") as guide:
        guide.section("From a shell", node)
        assert guide.section("From Python", node).startswith("4096 certified")
        assert "\n4096 certified" in guide.section("From Go", node)
        token = guide.section("Make a token for another host", aggregator)
        laptop.replacements["ctxcert://..."] = join_string(token)
        assert "gpu-01" in guide.section("Ask from that host", laptop)
    assert laptop.path("keys.pem").read_text() == (node.state / "keys.pem").read_text()

    with follow("maintain-a-fleet.md") as guide:
        guide.section("Check the fleet", aggregator)
        guide.section("Change the budgets", aggregator)
        assert "[profiles.interactive]" in aggregator.run("ctxcert policy show")
        guide.section("Choose when hosts are measured", aggregator)
        guide.section("Measure again", aggregator)
        guide.section("Pause a node", aggregator)
        guide.section("Revoke a certificate", aggregator)
        assert "revoked" in aggregator.run("ctxcert certs show 2").lower()
        assert "picker" in guide.section("Rotate the CA", aggregator)
        laptop.run("ctxcert certs list")
        wait_for(aggregator, "ctxcert certs rotate-ca", lambda said: "Not moved" not in said)
        assert "Phase: steady." in guide.section("When all members have moved", aggregator)
        guide.section("Back up and restore", aggregator)
        assert "certificate.revoke" in aggregator.run("ctxcert audit")
        guide.section("Remove a node", aggregator)
    assert "gpu-01" not in aggregator.run("ctxcert nodes list")


def test_run_replicas(computer, postgres):
    first = computer("aggregator")
    second = computer("aggregator")
    database = postgres.new_database()
    for each in (first, second):
        each.replacements["postgresql://ctxcert@db.example.net/ctxcert?passfile=/etc/ctxcert/pgpass"] = database
    first.run("ctxcert aggregator init --address certs.example.net")
    first.run("ctxcert token create --name before-the-move")

    with follow("run-replicas.md") as guide:
        guide.section("Move the first aggregator to PostgreSQL", first)
        shutil.copy(first.state / "authority.pem", second.home)
        guide.section("Add a replica", second)

    first.run("systemctl stop ctxcert-aggregator")
    assert "before-the-move" in second.run("ctxcert token list")


def test_upgrade_ctxcert(computer, serve, folder):
    release = released_source(folder / "release")
    aggregator = computer("aggregator")
    node = computer("agent")
    serve(node)
    old_program = folder / "old-ctxcert.py"
    old_program.write_text("from ctxcert_cli.main import main\nmain()\n")
    upgraded = {each: each.env for each in (aggregator, node)}
    for each in (aggregator, node):
        each.env = each.env | release.env | {"PROGRAM": f"{sys.executable} {old_program}"}
    aggregator.save("/etc/ctxcert/aggregator.toml", 'address = "certs.example.net"\nlevel = "quick"')
    aggregator.run("ctxcert aggregator init")
    token = join_string(aggregator.run("ctxcert token create"))
    node.run(f"ctxcert agent join {token} --name gpu-01 --url http://127.0.0.1:8080")
    wait_for_records(aggregator, 1)
    assert "0.2.0" in aggregator.run("ctxcert nodes list --json")

    with follow("upgrade-ctxcert.md") as guide:
        guide.section("Back up", aggregator)
        aggregator.env = upgraded[aggregator]
        guide.section("Upgrade the aggregator", aggregator)
        node.env = upgraded[node]
        guide.section("Upgrade the agents", node)
        wait_for(aggregator, "ctxcert nodes list", lambda said: __version__ in said)
        guide.section("Check the result", aggregator)

    assert aggregator.path("/srv/backups/before-upgrade.tar.gz").exists()
    assert "4k" in aggregator.run("ctxcert certs show 1")
