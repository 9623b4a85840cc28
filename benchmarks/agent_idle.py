"""What an agent costs while it has nothing to measure. Run from the checkout's root.

It is joined to a real aggregator over TLS, has certified the demo's engine, and checks it every minute as usual.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.one_host import demo_engine
from ctxcert_agent.config import CHECK_INTERVAL_S
from tests.support.command import wait_until
from tests.support.fleet_processes import Fleet

MIB = 2**20


def cpu_s(process: psutil.Process) -> float:
    """With that of the children that have ended, such as `contenox version`."""
    return sum(process.cpu_times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenox", type=Path, help="without it, the backend is raw")
    parser.add_argument("--context-dir", type=Path, help="code of your own, which each check must look over")
    parser.add_argument("--checks", type=int, default=3, help="how many minutes to watch")
    options = parser.parse_args()
    paths = {"contenox": options.contenox, "context_dir": options.context_dir}
    backend = [f"{key} = {json.dumps(str(path.absolute()))}" for key, path in paths.items() if path]
    backend += [] if options.contenox else ["raw = true"]
    with tempfile.TemporaryDirectory() as folder, demo_engine(512, threads=1) as url, Fleet(Path(folder)) as fleet:
        fleet.start(policy={"tiers": [512]})
        agent = fleet.agent("idle", url, "\n".join(backend), interval_s=CHECK_INTERVAL_S).start()
        wait_until(lambda: time.sleep(1) or fleet.valid(), 180)
        process, idle_s = psutil.Process(agent.process.pid), options.checks * CHECK_INTERVAL_S
        before_s = cpu_s(process)
        time.sleep(idle_s)
        share = (cpu_s(process) - before_s) / idle_s
        resident = sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
        assert fleet.valid(), "the certificate did not last"
    print(f"Resident: {resident / MIB:.1f} MiB, {resident / MIB / 90:.2f} of 90 MiB.")
    print(f"Processor: {share:.2%} of a core over {idle_s} s, {share / 0.005:.2f} of 0.5%.")


if __name__ == "__main__":
    main()
