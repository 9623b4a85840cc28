"""1,000 connected agents of which 100 measure, while agents and the aggregator are killed; release 0.2.0 likewise.

    python -m benchmarks.fleet_kills [--postgres]

The measuring agents climb a whole ladder at level full. Afterwards the store is held against the journals that
the agents kept. Today's aggregator runs until every ladder is certified, and the release's until the last kill.
"""

import argparse
import contextlib
import random
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from benchmarks.fleet_agents import JOURNAL_FILE, STOP_FILE
from benchmarks.fleet_versions import RELEASE, TODAY, VersionedFleet, fleet_of, node_names
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.sample_pb2 import Sample
from tests.support.postgres import Postgres

_PROCESSES = 2  # of the measuring agents
_FAULTS = ("agents", "aggregator", "agents")
_SAMPLES_BETWEEN_FAULTS = 12  # for each measuring agent
_TURN_S = 0.05
_LIMIT_S = 600


def problems(journal: Iterable[str], stored: Mapping[str, float], used: Sequence[Sequence[str]]) -> list[str]:
    """Return what was lost or repeated. `stored` has each sample's time by its id, and `used` each record's ids."""
    turns: dict[str, set[tuple[str, float]]] = {"begun": set(), "spooled": set()}
    for line in journal:
        stage, sample_id, turn_ms = line.split()
        turns[stage].add((sample_id, float(turn_ms)))
    uses = Counter(sample_id for ids in used for sample_id in ids)
    used_runs = {_run_of(sample_id) for sample_id in uses}
    counts = {
        "lost": len(turns["spooled"] - stored.items()),
        "stored, but never taken as such": len(stored.items() - turns["begun"]),
        "counted twice": sum(1 for times in uses.values() if times > 1),
        "counted, but not stored": len(uses.keys() - stored.keys()),
        "left out of its record": sum(1 for each in stored if _run_of(each) in used_runs and each not in uses),
    }
    return [f"{what}: {count}" for what, count in counts.items() if count]


def _run_of(sample_id: str) -> str:
    run_id, _, _ = sample_id.partition("/")
    return run_id


def _wait_for(what: str, condition: Callable[[], object]) -> None:
    started = time.monotonic()
    while not condition():
        assert time.monotonic() - started < _LIMIT_S, f"waited in vain for {what}"
        time.sleep(0.5)


def _wait_for_all_agents(fleet: VersionedFleet, agents: int, since: float) -> None:
    reported = f"nodes WHERE connected = 1 AND seen_ms >= {int(since * 1000)}"
    _wait_for("every agent to report", lambda: fleet.count(reported) == agents)


def _wait_for_more_samples(fleet: VersionedFleet, count: int) -> None:
    wanted = fleet.count("samples") + count
    _wait_for("more samples", lambda: fleet.count("samples") >= wanted)


def strike(fleet: VersionedFleet, groups: Sequence[Sequence[str]], agents: int, chance: random.Random) -> None:
    """Carry out the faults. Each comes while samples are arriving and every agent is connected."""
    measuring = sum(map(len, groups))
    for fault in _FAULTS:
        _wait_for_more_samples(fleet, _SAMPLES_BETWEEN_FAULTS * measuring)
        _wait_for("an open run", lambda: fleet.count("runs WHERE ending IS NULL"))
        if fault == "agents":
            victims = chance.choice(groups)
            fleet.kill_agents(victims)
            fleet.start_agents(victims, _TURN_S)
        else:
            fleet.aggregator.stop(signal.SIGKILL)
            killed_at = time.time()
            fleet.start_aggregator()
            _wait_for_all_agents(fleet, agents, killed_at)


def check(fleet: VersionedFleet, measuring: Sequence[str], agents: int, *, is_finished: bool) -> list[str]:
    journal = []
    for name in measuring:
        with contextlib.suppress(FileNotFoundError):  # it took no turn
            journal += (fleet.folder / name / JOURNAL_FILE).read_text().splitlines()
    stored = {}
    for run_id, position, data in fleet.rows("SELECT run_id, position, sample FROM samples"):
        stored[f"{run_id}/{position}"] = Sample.FromString(data).turn_ms
    issued = [
        Record.FromString(data) for (data,) in fleet.rows(f"SELECT record FROM records WHERE sequence > {agents}")
    ]
    found = problems(journal, stored, [record.provenance.sample_ids for record in issued])
    if void := fleet.count("samples JOIN runs ON id = run_id WHERE void = 1"):
        found.append(f"stored, but given up with their run: {void}")
    if is_finished and sorted(record.node for record in issued) != sorted(measuring):
        found.append("not every measuring node got exactly one record")
    return found


def run(version: str, database: str | None, agents: int, measuring_agents: int, seed: int) -> list[str]:
    """Run one version, print what happened, and return the problems."""
    names = node_names(agents)
    measuring = names[:measuring_agents]
    groups = [measuring[first::_PROCESSES] for first in range(_PROCESSES)]
    with fleet_of(version, database) as fleet:
        fleet.seed(agents, max_runs=measuring_agents)
        fleet.start_aggregator()
        for group in (*groups, names[measuring_agents:]):
            fleet.start_agents(group, _TURN_S)
        _wait_for_all_agents(fleet, agents, since=0)
        started = time.monotonic()
        fleet.measure_afresh(measuring)
        strike(fleet, groups, agents, random.Random(seed))
        if version == TODAY:
            _wait_for("every certificate", lambda: not fleet.count("jobs"))
        (fleet.folder / STOP_FILE).touch()
        _wait_for("empty spools", lambda: not any(fleet.folder.glob("n*/spool")))
        took_s = time.monotonic() - started
        found = check(fleet, measuring, agents, is_finished=version == TODAY)
        samples = fleet.count("samples")
        records = fleet.count(f"records WHERE sequence > {agents}")
    verdict = "; ".join(found) or "Nothing was lost or counted twice"
    print(f"{version}: {len(_FAULTS)} kills, {samples} samples and {records} records in {took_s:.0f} s. {verdict}.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--measuring", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true", help="needs initdb on PATH")
    given = parser.parse_args()
    found = {}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Postgres(shutil.which("initdb"))) if given.postgres else None
        for version in (TODAY, RELEASE):
            database = server.new_database() if server else None
            found[version] = run(version, database, given.agents, given.measuring, given.seed)
    sys.exit(1 if found[TODAY] else 0)


if __name__ == "__main__":
    main()
