"""The fixtures that tests in several folders share, and the rule for which tests are skipped as long."""

import os

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # as the command does, since tests start processes too
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import contextlib
import sys
import tempfile
from pathlib import Path

import pytest
import structlog
from click.testing import CliRunner
from hypothesis import settings

from ctxcert.errors import ExpectedError
from ctxcert_cli.main import cli
from tests.support import readers
from tests.support.command import ctxcert, write_policy
from tests.support.dashboard import Dashboard, troubled_fleet
from tests.support.fleet_in_process import Aggregator
from tests.support.fleet_processes import Fleet
from tests.support.host import Host
from tests.support.modeld import ScriptedModeld
from tests.support.package import install_wheel
from tests.support.postgres import Postgres
from tests.support.scripted import Scripted
from tests.support.thinking_backends import Thinker
from tests.support.tool_backend import ToolBackend
from tests.support.tools import need

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def is_long(item):
    return bool(item.get_closest_marker("long")) or "postgres" in item.fixturenames


def pytest_collection_modifyitems(config, items):
    wanted = os.environ.get("CTXCERT_LONG_TESTS")
    if wanted == "only":
        config.hook.pytest_deselected(items=[item for item in items if not is_long(item)])
        items[:] = filter(is_long, items)
    elif not wanted:
        for item in filter(is_long, items):
            item.add_marker(pytest.mark.skip("CTXCERT_LONG_TESTS is not set; make test-all sets it"))


# Backends and contenox


@pytest.fixture
def scripted():
    """Return a function that starts a scripted backend. All are stopped after the test."""
    servers = []

    def start(**script):
        if script.get("dialect") == "modeld":
            del script["dialect"]
            server = ScriptedModeld(**script)
        else:
            server = Scripted(**script)
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.die()


@pytest.fixture
def thinker():
    """Return a function that starts a scripted backend whose model thinks unless it is told not to."""
    servers = []

    def start(**script):
        servers.append(Thinker(**script))
        return servers[-1]

    yield start
    for server in servers:
        server.die()


@pytest.fixture
def tool_backend():
    """Return a function that starts a scripted backend whose model calls tools."""
    servers = []

    def start(tools=None, **script):
        servers.append(ToolBackend(tools, **script))
        return servers[-1]

    yield start
    for server in servers:
        server.die()


@pytest.fixture
def host(folder):
    """Return this host, on which a test starts servers that have a process of their own."""
    with contextlib.closing(Host(folder)) as this_host:
        yield this_host


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Return the path of a program that stands in for contenox."""
    return write_stand_in(tmp_path_factory.mktemp("bin"), "stand_in_contenox.py")


@pytest.fixture(scope="session")
def stand_in_agent(tmp_path_factory):
    """Return a function that gives a stand-in for contenox with an agent, which `reorders` tools or `cuts` files."""
    return lambda habit="sound": write_stand_in(tmp_path_factory.mktemp("bin"), "stand_in_agent.py", habit)


def write_stand_in(folder, script, argument=""):
    """Write a program that runs a script of tests/support. The shell answers what needs no Python."""
    program = folder / "contenox"
    source = Path(__file__).parent / "support" / script
    program.write_text(
        "#!/bin/sh\n"
        'case "$1" in\n'
        "    config) ;;\n"
        "    version) echo contenox version v1.0.0 ;;\n"
        f'    *) exec "{sys.executable}" -S "{source}" {argument} "$@" ;;\n'
        "esac\n"
    )
    program.chmod(0o755)
    return program


# Commands


@pytest.fixture
def certify(tmp_path):
    """Return a function that runs `ctxcert certify --json` on a URL: raw and quick, unless told otherwise."""

    def run(url, *arguments, policy=None, env=None, json=True, **running):
        options = ["--policy", write_policy(tmp_path, policy), "--state-dir", tmp_path / "state", "--level", "quick"]
        if url:
            options += ["--url", url]
        if "--contenox" not in arguments:
            options.append("--raw")
        if json:
            options.append("--json")
        return ctxcert("certify", *options, *arguments, env=env, **running)

    return run


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Return the built wheel, installed outside the checkout. It is shared: no test may change it."""
    return install_wheel(tmp_path_factory.mktemp("installed"))


@pytest.fixture
def own_logs():
    """Restore the log's configuration after a test that changes it in this process."""
    before = structlog.get_config()
    yield
    structlog.configure(**before)


@pytest.fixture
def run(tmp_path, monkeypatch, own_logs):
    """Return a function that runs a command in this process, in an empty folder, on a host with no other state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr("ctxcert_cli.connect.paths._system_or_own", lambda system, own: own)

    def invoke(*arguments, stdin=None):
        result = CliRunner().invoke(cli, list(map(str, arguments)), input=stdin)
        if isinstance(result.exception, ExpectedError):
            return result.exception.exit_status, str(result.exception)
        if not isinstance(result.exception, SystemExit | None):
            raise result.exception
        return result.exit_code, result.stdout

    return invoke


# Fleets and databases


@pytest.fixture
def folder():
    """Return a folder with a short path, since the path of a socket may not be long."""
    with tempfile.TemporaryDirectory(prefix="fleet-", dir="/tmp") as name:
        yield Path(name)


@pytest.fixture(scope="session")
def postgres():
    with Postgres(need("initdb"), "fsync=off") as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
def new_database(request):
    """Return a function that gives a config's `database`. A test that uses this runs on both databases."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: None


@pytest.fixture
async def aggregator(folder, new_database):
    """Return a function that starts a real aggregator in this process, for scripted agents to dial."""
    started = []

    async def start(**config):
        config = {"database": new_database()} | config
        server = Aggregator(folder / str(len(started)), **config)
        started.append(server)
        await server.start()
        return server

    yield start
    for server in started:
        await server.close()


@pytest.fixture
def fleet(folder):
    """Return a fleet whose services are forked from a warm server. See support/warm.py for what that changes."""
    with Fleet(folder, real_processes=False) as running:
        yield running
        print(running.logs())  # shown when the test has failed


@pytest.fixture
def real_fleet(folder):
    """Return a fleet whose services and workers each start in a fresh interpreter."""
    with Fleet(folder) as running:
        yield running
        print(running.logs())


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    """Return the dashboard of a fleet with one node for each kind of trouble. It is shared: no test may change it."""
    with Dashboard(tmp_path_factory.mktemp("troubled"), troubled_fleet) as dashboard:
        yield dashboard


# The clients that read certificates


@pytest.fixture(scope="session")
def python_reader():
    return readers.python_reader()


@pytest.fixture(scope="session")
def go_reader(tmp_path_factory):
    return readers.go_reader(tmp_path_factory.mktemp("go"))


@pytest.fixture(params=["python_reader", "go_reader"])
def reader(request):
    """Return each client in turn."""
    return request.getfixturevalue(request.param)
