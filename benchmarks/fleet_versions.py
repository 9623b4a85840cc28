"""A certified fleet of processes on loopback, whose aggregator is today's or that of release 0.2.0."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.fleet_agents import CELL_FILE
from ctxcert.v1.admin_service_pb2 import RecertifyRequest
from ctxcert_agent.uplink.credentials import begin_lineage
from tests.released.source import ROOT, ReleasedSource, released_source
from tests.support.command import environment, wait_until
from tests.support.fleet_processes import Fleet

RELEASE = "0.2.0"
TODAY = "today"
# Each version fills its store with its own code. Every identity is saved in a folder of its name.
_SEED = f"""
import sys
from pathlib import Path
from benchmarks.fleet_seed import Fleet, cell, seed
folder, database, port, join_port, nodes = sys.argv[1:]
fleet = Fleet(Path(folder), database or None)
fleet.port, fleet.join_port = int(port), int(join_port)
for name, identity in seed(fleet, int(nodes)).items():
    (fleet.folder / name).mkdir()
    identity.save(fleet.folder / name)
(fleet.folder / "{CELL_FILE}").write_bytes(cell().SerializeToString())
"""


class VersionedFleet(Fleet):
    """A fleet whose agents are those of benchmarks/fleet_agents.py, several to a process."""

    def __init__(self, folder: Path, database: str | None, release: ReleasedSource | None) -> None:
        super().__init__(folder, database)
        self._release = release
        self._hosts: dict[Sequence[str], subprocess.Popen] = {}  # by the names of their agents

    def __exit__(self, *raised: object) -> None:
        for names in list(self._hosts):
            self.kill_agents(names)
        super().__exit__(*raised)

    @property
    def location(self) -> Path | str:
        return self.database or self.aggregator.state / "ctxcert.db"

    def seed(self, nodes: int, max_runs: int) -> None:
        """Fill the store with the certified nodes n0, n1 and so on."""
        arguments = [self.folder, self.database or "", self.port, self.join_port, nodes]
        source = self._release.folder if self._release else ROOT
        env = environment(**self._release.env) if self._release else environment()
        subprocess.run([sys.executable, "-c", _SEED, *map(str, arguments)], cwd=source, env=env, check=True)
        self.aggregator.config.write_text(f"max_runs = {max_runs}\n{self.aggregator.config.read_text()}")
        for name in node_names(nodes):
            begin_lineage(self.folder / name)

    def start_aggregator(self) -> None:
        if self._release is None:
            super().start_aggregator()
            return
        before = self.aggregator.said("aggregator ready") if self.aggregator.log.exists() else 0
        self._release.start(self.aggregator)
        wait_until(lambda: self.aggregator.said("aggregator ready") > before)

    def start_agents(self, names: Sequence[str], turn_s: float) -> None:
        """Start these agents in one process."""
        argv = [sys.executable, "-m", "benchmarks.fleet_agents", self.folder, str(turn_s), *names]
        self._hosts[names] = subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE)

    def kill_agents(self, names: Sequence[str]) -> None:
        with self._hosts.pop(names) as host:
            host.send_signal(signal.SIGKILL)

    def count(self, rows: str) -> int:
        [(count,)] = self.rows(f"SELECT count(*) FROM {rows}")
        return count

    def measure_afresh(self, names: Sequence[str]) -> None:
        """Have these nodes climb a whole ladder at level full, with nothing borrowed from an earlier confirmation."""
        self.call("Recertify", RecertifyRequest(selector={"nodes": names}))

    def processor_s(self) -> float:
        """Return the processor time that the aggregator has used so far."""
        used = psutil.Process(self.aggregator.process.pid).cpu_times()
        return used.user + used.system


def node_names(count: int) -> tuple[str, ...]:
    return tuple(f"n{number}" for number in range(count))


@contextlib.contextmanager
def fleet_of(version: str, database: str | None = None) -> Iterator[VersionedFleet]:
    """Yield an empty fleet of this version, and afterwards end its processes and delete its files."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no aggregator behind
    folder = Path(tempfile.mkdtemp(prefix="fleet-"))
    try:
        release = released_source(folder / "release", also=["benchmarks", "tests"]) if version == RELEASE else None
        with VersionedFleet(folder, database, release) as fleet:
            yield fleet
    finally:
        shutil.rmtree(folder)
