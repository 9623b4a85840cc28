"""Runs that cannot start, and the run that the last process left."""

import asyncio
import time

import pytest

from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.run_pb2 import Run
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_CELL_CHANGED, ERROR_KIND_SETUP, ERROR_KIND_UNSPECIFIED
from ctxcert_agent.cells.poller import STUCK_AFTER_S, BackendPoller
from ctxcert_agent.config import CellSource, Settings
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.runs.leased_run import LeasedRun
from ctxcert_agent.runs.runner import Runner
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.target import Target


class Node:
    """A runner whose backend has the one cell "cell". No test here gets as far as that backend."""

    def __init__(self, folder):
        settings = Settings(folder, [], {})
        self.poller = BackendPoller(CellSource(Target("url")), settings)
        self.poller.found["cell"] = None
        self.spool = Spool(folder)
        self.runner = Runner(settings, [self.poller], self.spool, Drain(folder), lambda: None)

    def make_check_stuck(self):
        self.poller.checking_since = time.monotonic() - STUCK_AFTER_S - 1

    @property
    def end(self):
        return self.spool.messages[-1].run_end


async def test_a_run_for_an_unknown_cell_ends_with_an_error(folder):
    node = Node(folder)

    await node.runner.carry_out(LeasedRun(Run(id="run", cell_id="other")))

    assert (node.end.run_id, node.end.error.kind) == ("run", ERROR_KIND_SETUP)


async def test_a_stuck_check_blocks_the_node(folder):
    node = Node(folder)
    assert node.runner.blocked_reason() == ""
    node.make_check_stuck()

    await node.runner.carry_out(LeasedRun(Run(id="run", cell_id="cell")))

    assert "does not end" in node.runner.blocked_reason()
    assert (node.end.error.kind, node.end.error.message) == (ERROR_KIND_BUSY, node.runner.blocked_reason())


@pytest.mark.parametrize("trouble", ["the check is stuck", "the run is stopped"])
async def test_a_run_does_not_wait_for_a_check_for_ever(folder, trouble):
    node = Node(folder)
    leased = LeasedRun(Run(id="run", cell_id="cell"))
    await node.poller.lock.acquire()
    waiting = asyncio.create_task(node.runner.carry_out(leased))
    await asyncio.sleep(0)
    assert not waiting.done()

    if trouble == "the check is stuck":
        node.make_check_stuck()
    else:
        leased.stop.set()
    await asyncio.wait_for(waiting, 30)

    assert (node.end.cut_short, node.end.HasField("error")) == (True, False)


@pytest.mark.parametrize(
    ("cell_id", "index", "error_kind"),
    [("cell", 0, ERROR_KIND_UNSPECIFIED), ("gone", 0, ERROR_KIND_CELL_CHANGED), ("cell", 1, ERROR_KIND_CELL_CHANGED)],
    ids=["sound", "cell gone", "sample missing"],
)
def test_an_interrupted_run_counts_only_with_its_cell_and_all_its_samples(folder, cell_id, index, error_kind):
    left = Spool(folder)
    left.begin("run", cell_id)
    left.add(AgentMessage(sample={"run_id": "run", "index": index}))
    node = Node(folder)

    node.runner.close_interrupted()

    assert (node.end.agent_died, node.end.cut_short, node.end.error.kind) == (True, True, error_kind)
