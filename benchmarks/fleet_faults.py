"""Strike a small fleet with faults at random moments, and check what must hold whatever happens.

    python -m benchmarks.fleet_faults --seconds 120

Two agents certify scripted backends again and again, on loopback. It fails if a sample that was ever stored is
gone, a run or a record lacks a sample or has one twice, a child outlives its agent, or the fleet does not recover.
"""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from ctxcert.v1.admin_service_pb2 import RecertifyRequest
from tests.support.command import wait_until
from tests.support.fleet_processes import Fleet
from tests.support.network import Relay
from tests.support.scripted import Scripted


def strike(fleet: Fleet, seconds: float, chance: random.Random) -> Counter[str]:
    fleet.start()
    faults, seen = Counter[str](), set[str]()
    with contextlib.closing(Relay(fleet.port)) as relay:
        top = f'aggregator = "{relay.address}"'
        agents = [fleet.agent(name, Scripted(decode_ms=10).url, top=top).start() for name in "ab"]
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for name in "ab":
                if (node := fleet.node(name)).cells and not node.jobs:
                    fleet.call("Recertify", RecertifyRequest(selector={"nodes": [name]}))
            time.sleep(chance.uniform(0, 4))
            assert seen <= (seen := fleet.stored()), "a stored sample is gone"
            fault = chance.choice(["agent killed", "aggregator killed", "network cut"])
            faults[fault] += 1
            if fault == "agent killed":
                victim = chance.choice(agents)
                victim.stop(signal.SIGKILL)
                victim.start()
            elif fault == "aggregator killed":
                fleet.aggregator.stop(signal.SIGKILL)
                fleet.start_aggregator()
            else:
                relay.cut()
                time.sleep(chance.uniform(0, 1))
                relay.is_cut = False
        wait_until(lambda: all(fleet.node(name).connected and not fleet.node(name).jobs for name in "ab"), 120)
    assert seen <= fleet.stored(), "a stored sample is gone"
    assert [each.provisional_context for each in fleet.valid()] == [1024, 1024]
    fleet.check_evidence()
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fleet-", dir="/tmp") as folder, Fleet(Path(folder)) as fleet:
        faults = strike(fleet, options.seconds, random.Random(options.seed))
        [counts] = fleet.rows(
            "SELECT (SELECT count(*) FROM samples), (SELECT count(*) FROM records), count(*), sum(void),"
            " (SELECT count(*) FROM samples JOIN runs ON id = run_id WHERE void) FROM runs"
        )
    print(", ".join(f"{fault}: {count}" for fault, count in sorted(faults.items())))
    print("{} samples, {} records, {} runs; {} runs were given up, with {} samples. All checks held.".format(*counts))


if __name__ == "__main__":
    main()
