import os

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # as the command does, since tests start processes too
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import tempfile
from pathlib import Path

import pytest

from tests.fleet.in_process import Aggregator
from tests.fleet.processes import Fleet


@pytest.fixture
def folder():
    """Short, since the path of a socket may not be long."""
    with tempfile.TemporaryDirectory(prefix="fleet-", dir="/tmp") as name:
        yield Path(name)


@pytest.fixture
async def aggregator(folder):
    """Starts a real aggregator in this process, for scripted agents to dial."""
    started = []

    async def start(**config):
        started.append(Aggregator(folder / str(len(started)), **config))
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
