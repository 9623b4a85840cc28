import pytest

from ctxcert_agent.cells.describe import find_cell
from ctxcert_agent.target import Target


@pytest.fixture
def cell_of(tmp_path):
    """Return a function that describes a server, with no fact declared unless it is given."""

    async def describe(server, **target):
        return (await find_cell(Target(server.url, **target), tmp_path / "cache")).cell

    return describe


@pytest.fixture
def no_process(monkeypatch):
    """Do not look for a backend's process. That takes long on a host where other servers run."""
    monkeypatch.setattr("ctxcert_agent.backends.http.find_server", lambda *_: None)
