"""Many agents in one process: the product's link, spool and certificate cache, with turns drawn from a model.

Each agent notes its turns in a journal of its own, which the aggregator never sees.
"""

import asyncio
import os
import random
import sys
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from ctxcert.system.connections import allow_many_connections
from ctxcert.system.service import configure_logs
from ctxcert.v1.agent_service_pb2 import AgentMessage, BackendReport, CellReport, Inventory
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_agent.config import Settings
from ctxcert_agent.runs.leased_run import LeasedRun
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.answer_cache import AnswerCache
from ctxcert_agent.uplink.credentials import Credentials
from ctxcert_agent.uplink.link import Link
from tests.support import simulator

CELL_FILE = "cell.pb"
JOURNAL_FILE = "journal.txt"
STOP_FILE = "stop"  # once it is there, the agents end their runs and begin no other
_RECALL = 0.95
_MODEL = simulator.Model(right=lambda tier, probe: _RECALL)


class Agent:
    """An agent whose state directory holds its identity already."""

    def __init__(self, folder: Path, cell: Cell) -> None:
        self._folder = folder
        self._credentials = Credentials(folder)
        self._spool = Spool(folder)
        name = self._credentials.node
        reports = [BackendReport(name="backend", cells=[CellReport(cell=cell)])]
        self.held = AnswerCache(name, folder, folder / "keys.pem")
        self.held.update_cells(reports)
        self._link = Link(name, Settings(folder, [], {}), self._spool, lambda: Inventory(backends=reports), self.held)

    async def stay_connected(self) -> None:
        await asyncio.gather(self._link.keep_connected(self._credentials), self._link.keep_reporting())

    async def keep_measuring(self, turn_s: float) -> None:
        """Carry out each leased run. Every turn waits `turn_s`, whatever time its sample states."""
        if self._spool.run_id and not self._spool.has_ended:
            self._end_run(RunEnd(cut_short=True, agent_died=True))
        while leased := await self._link.next_run():
            if self._is_told_to_stop():
                return
            await self._carry_out(leased, turn_s)

    def _is_told_to_stop(self) -> bool:
        return self._folder.with_name(STOP_FILE).exists()

    async def _carry_out(self, leased: LeasedRun, turn_s: float) -> None:
        run = leased.run
        self._spool.begin(run.id, run.cell_id)
        answers = random.Random(f"{self._folder.name} {run.tier_tokens} {run.steps[0].document} {run.short_context}")
        for index, sample in enumerate(simulator.carry_out(run, _MODEL, answers)):
            await asyncio.sleep(turn_s * random.uniform(0.5, 1.5))
            if self._is_told_to_stop():
                leased.stop.set()
            if leased.stop.is_set():
                break
            sample.index = index
            sample.workload.CopyFrom(run.workload)
            sample.started_at.GetCurrentTime()
            sample.turn_ms += random.random()  # so that no two turns are the same
            self._note(f"begun {run.id}/{index} {sample.turn_ms!r}")
            self._spool.add(AgentMessage(sample=sample))
            self._note(f"spooled {run.id}/{index} {sample.turn_ms!r}")
            self._link.send_news()
        self._end_run(RunEnd(cut_short=leased.stop.is_set()))

    def _end_run(self, end: RunEnd) -> None:
        end.run_id = self._spool.run_id
        end.sample_count = self._spool.samples
        self._spool.add(AgentMessage(run_end=end))
        self._link.send_news()

    def _note(self, line: str) -> None:
        with (self._folder / JOURNAL_FILE).open("a") as journal:
            journal.write(f"{line}\n")


async def _run(folder: Path, turn_s: float, names: list[str]) -> None:
    cell = Cell.FromString((folder / CELL_FILE).read_bytes())
    async with asyncio.TaskGroup() as group:
        for name in names:
            agent = Agent(folder / name, cell)
            group.create_task(agent.keep_measuring(turn_s))
            group.create_task(agent.stay_connected())
        await asyncio.to_thread(sys.stdin.read)  # which ends with the process that started this one
        os._exit(0)


if __name__ == "__main__":
    allow_many_connections()
    configure_logs("error")
    # Real agents have a disk each. Here they would wait for each other's, and a killed process loses no written file.
    os.fsync = lambda descriptor: None
    asyncio.run(_run(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]))
