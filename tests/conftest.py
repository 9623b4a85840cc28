import os

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # as the command does, since tests start processes too
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.command import ctxcert, write_policy
from tests.support.modeld import ScriptedModeld
from tests.support.scripted import Scripted

pytest_plugins = ["tests.support.fleet_fixtures", "tests.support.reader_fixtures", "tests.support.display_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in [] if os.environ.get("CTXCERT_LONG_TESTS") else items:
        if item.get_closest_marker("long") or "postgres" in item.fixturenames:
            item.add_marker(pytest.mark.skip("CTXCERT_LONG_TESTS is not set"))


@pytest.fixture
def scripted():
    """Starts scripted backends, and stops them after the test."""
    servers = []

    def start(**script):
        is_modeld = script.get("dialect") == "modeld" and script.pop("dialect")
        servers.append((ScriptedModeld if is_modeld else Scripted)(**script))
        return servers[-1]

    yield start
    for server in servers:
        server.die()


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    program = tmp_path_factory.mktemp("bin") / "contenox"
    source = Path(__file__).parent / "support" / "stand_in_contenox.py"
    program.write_text(f'#!/bin/sh\n[ "$1" = config ] || exec "{sys.executable}" -S "{source}" "$@"\n')
    program.chmod(0o755)
    return program


@pytest.fixture
def certify(tmp_path):
    """Runs `ctxcert certify --json` on a URL: raw and quick, unless the arguments say otherwise."""

    def run(url, *arguments, policy=None, env=None, json=True, real_process=False):
        arguments = [str(argument) for argument in arguments]
        defaults = ["--level", "quick", *["--raw"] * ("--contenox" not in arguments), *["--json"] * json]
        files = ["--policy", write_policy(tmp_path, policy), "--state-dir", tmp_path / "state"]
        where = ["--url", url] if url else []
        return ctxcert("certify", *where, *files, *defaults, *arguments, env=env, real_process=real_process)

    return run
