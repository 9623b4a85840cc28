import pytest
import structlog
from click.testing import CliRunner

from ctxcert.errors import ExpectedError
from ctxcert_cli.main import cli
from tests.support.dashboard import Dashboard, troubled_fleet


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    """Shared, so no test may change it."""
    with Dashboard(tmp_path_factory.mktemp("troubled"), troubled_fleet) as dashboard:
        yield dashboard


@pytest.fixture
def own_logs():
    """For a test that configures the log of this process."""
    before = structlog.get_config()
    yield
    structlog.configure(**before)


@pytest.fixture
def run(tmp_path, monkeypatch, own_logs):
    """Runs a command in this process, in an empty folder, on a host with no other state."""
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
