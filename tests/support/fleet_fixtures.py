import tempfile
from pathlib import Path

import pytest

from tests.support.fleet_in_process import Aggregator
from tests.support.fleet_processes import Fleet
from tests.support.postgres import Postgres
from tests.support.tools import need


@pytest.fixture
def folder():
    """Short, since the path of a socket may not be long."""
    with tempfile.TemporaryDirectory(prefix="fleet-", dir="/tmp") as name:
        yield Path(name)


@pytest.fixture(scope="session")
def postgres():
    with Postgres(need("initdb"), "fsync=off") as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.long)])
def new_database(request):
    """Whatever uses this runs on both databases. It gives the config's `database`."""
    return request.getfixturevalue("postgres").new_database if request.param == "postgres" else lambda: None


@pytest.fixture
async def aggregator(folder, new_database):
    """Starts a real aggregator in this process, for scripted agents to dial."""
    started = []

    async def start(**config):
        started.append(Aggregator(folder / str(len(started)), **{"database": new_database()} | config))
        await started[-1].start()
        return started[-1]

    yield start
    for each in started:
        await each.close()


@pytest.fixture
def fleet(folder):
    with Fleet(folder) as running:
        yield running
        print(running.logs())  # shown when the test has failed
