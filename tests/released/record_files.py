"""Records the files that this version of ctxcert writes, by running it against scripted backends.

Usage: python -m tests.released.record_files FOLDER
"""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ctxcert import Client
from tests.released.outage import stop_aggregator_during_a_run
from tests.released.recordings import declared_route
from tests.support.command import DECLARED, WITH_QUALITY, ctxcert, wait_until, write_policy
from tests.support.fleet_processes import Fleet
from tests.support.network import free_ports
from tests.support.postgres import Postgres
from tests.support.scripted import Scripted

PATIENCE_S = 400
CHECK_INTERVAL_S = 2

# Loaded by every process, so that no file names the recording machine or is tied to it.
ANONYMOUS_HOST = """
import pathlib
import socket

read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *a, **k: "" if str(path) == "/etc/machine-id" else read_text(path, *a, **k)
socket.gethostname = lambda: "laptop"
"""


def succeed(*arguments):
    result = ctxcert(*arguments)
    assert result.status == 0, result.stderr
    return result.stdout


def install_contenox(folder):
    program = folder / "contenox"
    source = Path(__file__).parents[1] / "support" / "stand_in_contenox.py"
    program.write_text(f'#!/bin/sh\n[ "$1" = config ] || exec "{sys.executable}" -S "{source}" "$@"\n')
    program.chmod(0o755)
    return program


def keep_state(state, target):
    """Copies a state directory. A SQLite store becomes a text dump, and sockets and locks are left out."""
    shutil.copytree(state, target, ignore=shutil.ignore_patterns("*.sock", "*lock", "ctxcert.db*"))
    if (state / "ctxcert.db").exists():
        with contextlib.closing(sqlite3.connect(state / "ctxcert.db")) as database:
            (target / "ctxcert.sql").write_text("\n".join(database.iterdump()) + "\n")


def dump_postgres(url):
    """Gives plain SQL that a driver can run: no psql commands, comments or settings of one server version."""
    pg_dump = Path(shutil.which("initdb")).resolve().with_name("pg_dump")
    dump = subprocess.check_output([pg_dump, "--inserts", "--no-owner", "--no-privileges", url], text=True)
    noise = ("--", "\\", "SET ", "SELECT pg_catalog.set_config")
    return "".join(line + "\n" for line in dump.splitlines() if line and not line.startswith(noise))


def record_certify(scratch, contenox, target):
    scratch.mkdir()
    state = scratch / "state"
    policy = write_policy(scratch, WITH_QUALITY)
    route = ["--url", Scripted().url, "--contenox", contenox]
    printed = succeed("certify", *route, *DECLARED, "--policy", policy, "--state-dir", state, "--json")
    keep_state(state, target / "state")
    (target / "printed.json").write_text(printed)


def records_of(fleet, node):
    return [each for each in fleet.valid() if each.node == node]


def record_history(fleet):
    """Leaves a stale record with a waiting job, a revoked record, a removed node and a rotated key."""
    upgraded = Scripted()
    second = fleet.agent("gpu-2", upgraded.url, interval_s=CHECK_INTERVAL_S).start()
    third = fleet.agent("gpu-3", Scripted(dialect="vllm").url, interval_s=CHECK_INTERVAL_S).start()

    wait_until(lambda: records_of(fleet, "gpu-2"), PATIENCE_S)
    succeed("nodes", "pause", "gpu-2", "--state-dir", fleet.aggregator.state)
    upgraded.script.build = "b2"
    wait_until(lambda: not records_of(fleet, "gpu-2"), PATIENCE_S)
    second.stop()

    [revoked] = wait_until(lambda: records_of(fleet, "gpu-3"), PATIENCE_S)
    third.stop()
    for command in (
        ["certs", "revoke", revoked.sequence, "--reason", "a fan has failed"],
        ["nodes", "remove", "gpu-3"],
        ["certs", "rotate-key"],
    ):
        succeed(*command, "--state-dir", fleet.aggregator.state)


def record_reader(fleet, certificate, target):
    """Keeps an export, and what a reader has: its identity, the keys and its memory."""
    admin = ["--state-dir", fleet.aggregator.state]
    login = fleet.folder / "login"
    token = succeed("token", "create", "--role", "reader", "--name", "picker", *admin)
    succeed("login", token.strip(), "--state-dir", login)
    keep_state(login, target / "login")
    succeed("certs", "export", certificate.sequence, "--output", target / "export.json", *admin)
    (target / "keys.pem").write_text(succeed("certs", "keys", *admin))

    memory = fleet.folder / "memory.json"
    client = Client(identity=login, node="gpu-1", keys=target / "keys.pem", memory=memory, timeout_s=60)
    assert client.context("sha256:00", backend="llama-server").tokens == 1024
    shutil.copy(memory, target)


def record_fleet(scratch, contenox, target, database=None):
    scratch.mkdir()
    with Fleet(scratch, database) as fleet:
        rules = f"identity_days = 3650\ndashboard.port = {free_ports(1)[0]}"
        fleet.start(f'level = "quick"\n{rules}')
        record_history(fleet)

        fleet.aggregator.stop()
        config = fleet.aggregator.config
        config.write_text(config.read_text().replace('"quick"', '"full"'))
        fleet.start_aggregator()
        succeed("policy", "apply", write_policy(scratch, WITH_QUALITY), "--state-dir", fleet.aggregator.state)

        backend = Scripted()
        route = declared_route(contenox)
        agent = fleet.agent("gpu-1", backend.url, route, 'labels.rack = "r1"', CHECK_INTERVAL_S).start()
        [certified] = wait_until(lambda: [each for each in fleet.valid() if each.certified_context], PATIENCE_S)
        record_reader(fleet, certified, target)
        stop_aggregator_during_a_run(fleet, agent, backend)
        agent.stop(signal.SIGKILL)

        keep_state(fleet.aggregator.state, target / "aggregator")
        keep_state(agent.state, target / "agent")
        if database:
            (target / "aggregator" / "postgres.sql").write_text(dump_postgres(database))


def record(target):
    with (
        tempfile.TemporaryDirectory(prefix="ctxcert-", dir="/tmp") as name,
        Postgres(shutil.which("initdb"), "fsync=off") as postgres,
        ThreadPoolExecutor() as pool,
    ):
        scratch = Path(name)
        (scratch / "sitecustomize.py").write_text(ANONYMOUS_HOST)
        os.environ["PYTHONPATH"] = str(scratch)
        os.environ["SUDO_USER"] = "dana"
        contenox = install_contenox(scratch)
        recordings = [
            pool.submit(record_certify, scratch / "certify", contenox, target / "certify"),
            pool.submit(record_fleet, scratch / "sqlite", contenox, target / "sqlite"),
            pool.submit(record_fleet, scratch / "postgres", contenox, target / "postgres", postgres.new_database()),
        ]
        for recording in recordings:
            recording.result()


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
