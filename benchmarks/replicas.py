"""Two replicas under load. In each round one is killed in mid-run, and then PostgreSQL crashes in mid-run.

    python -m benchmarks.replicas

It fails if a sample is lost, a run is assigned twice or a sequence number is used again. It needs initdb on PATH.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from tests.support.campaign import campaign
from tests.support.postgres import Postgres
from tests.support.scripted import Scripted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        database = stack.enter_context(Postgres(shutil.which("initdb")))

        def scripted(**script: object) -> Scripted:
            stack.callback((backend := Scripted(**script)).die)
            return backend

        seen = campaign(folder, database, scripted, given.agents, given.rounds, 'level = "quick"\nmax_runs = 4')
    print(f"{given.rounds} kills and {given.rounds} database crashes struck {given.agents} agents:", end=" ")
    print(f"{seen['runs']} runs and {seen['records']} records, each once.")
    print(f"{seen['stored']} of {seen['taken']} samples are stored. Failover took up to {seen['failover_s']:.1f} s.")


if __name__ == "__main__":
    main()
