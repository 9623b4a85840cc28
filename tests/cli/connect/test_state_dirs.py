"""Telling what a state directory is, and choosing one when none is named."""

from pathlib import Path

import pytest

from ctxcert.errors import ConfigError
from ctxcert_cli.connect import state_dirs
from ctxcert_cli.connect.state_dirs import Kind, default_admin_dir, default_reader_dir, resolve

RELEASE = Path(__file__).parents[2] / "recordings" / "releases" / "0.2.0" / "sqlite"


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("files", "kinds", "leads_to_fleet"),
    [
        ([], set(), False),
        (["lock", "cache/counts.jsonl"], set(), False),
        (["ctxcert.db"], {Kind.LOCAL_STORE}, False),
        (["identity.pem"], {Kind.LOGIN}, True),
        (["identity.pem", "node.json"], {Kind.AGENT}, True),
        (["identity.pem", "node.json", "agent.sock"], {Kind.AGENT}, True),
        (["agent.sock"], {Kind.AGENT}, False),  # the folder that systemd gives the agent for its socket
        (["authority.pem", "ctxcert.db"], {Kind.AGGREGATOR}, True),
        (["authority.pem", "admin.sock"], {Kind.AGGREGATOR}, True),  # its store is in PostgreSQL
        (["ctxcert.db", "identity.pem"], {Kind.LOCAL_STORE, Kind.LOGIN}, True),
        (["ctxcert.db", "identity.pem", "node.json"], {Kind.LOCAL_STORE, Kind.AGENT}, True),
        (["authority.pem", "ctxcert.db", "identity.pem"], {Kind.AGGREGATOR, Kind.LOGIN}, True),
    ],
)
def test_the_files_say_what_a_directory_is(tmp_path, files, kinds, leads_to_fleet):
    state_dir = resolve(fill(tmp_path, *files))

    assert state_dir.kinds == kinds
    assert state_dir.leads_to_fleet == leads_to_fleet


@pytest.mark.parametrize(
    ("name", "kind"), [("agent", Kind.AGENT), ("aggregator", Kind.AGGREGATOR), ("login", Kind.LOGIN)]
)
def test_the_directories_that_a_release_wrote_are_recognised(name, kind):
    assert resolve(RELEASE / name).kinds == {kind}


def test_a_missing_directory_is_nothing(tmp_path):
    assert resolve(tmp_path / "mistyped").kinds == set()


def test_an_agents_socket_is_found_in_its_directory_or_under_any_name(tmp_path):
    fill(tmp_path, "agent.sock", "other")

    assert resolve(tmp_path).agent_socket == tmp_path / "agent.sock"
    assert resolve(tmp_path / "other").agent_socket == tmp_path / "other"
    assert resolve(tmp_path / "other").kinds == {Kind.AGENT}


def test_a_directory_that_we_may_not_enter_is_taken_for_a_services(tmp_path, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # no mode keeps root out

    assert resolve(tmp_path).kinds == {Kind.UNREADABLE}
    assert resolve(tmp_path).leads_to_fleet


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The default state directory, on a host with no system-wide state."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("ctxcert_cli.connect.paths._system_or_own", lambda system, own: own)
    monkeypatch.setattr(state_dirs, "RUN_DIR", tmp_path / "ctxcert" / "run")
    return tmp_path / "ctxcert"


def test_readers_prefer_an_agent_then_an_aggregator_then_a_login_then_the_local_store(home):
    with pytest.raises(ConfigError, match="nothing has been certified"):
        default_reader_dir()

    for file in ("ctxcert.db", "login/identity.pem", "aggregator/admin.sock", "agent/agent.sock", "run/agent.sock"):
        fill(home, file)
        assert default_reader_dir() == (home / file).parent
    assert default_reader_dir(with_agents=False) == home / "aggregator"


def test_readers_pass_over_services_that_are_not_running(home):
    fill(home, "ctxcert.db", "aggregator/authority.pem", "agent/identity.pem", "agent/node.json")

    assert default_reader_dir() == home


def test_admins_use_a_login_unless_the_aggregator_is_running_here(home):
    assert default_admin_dir() == home / "aggregator"

    fill(home, "aggregator/authority.pem", "login/identity.pem")
    assert default_admin_dir() == home / "login"

    fill(home, "aggregator/admin.sock")
    assert default_admin_dir() == home / "aggregator"
