"""Whether an agent grows as it works: a scripted backend is certified again and again. Run from the checkout's root."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from ctxcert.v1.admin_service_pb2 import RecertifyRequest
from tests.support.command import WITH_QUALITY, wait_until
from tests.support.fleet_processes import Fleet
from tests.support.scripted import Scripted

MIB = 2**20
_WARM_UP_SAMPLES = 500


def certify_again(fleet: Fleet) -> int:
    """Gives the number of samples that are stored by then."""
    issued = max(each.sequence for each in fleet.certificates())
    fleet.call("Recertify", RecertifyRequest())
    wait_until(lambda: time.sleep(0.1) or (not fleet.node("busy").jobs and fleet.valid()[0].sequence > issued), 180)
    return fleet.rows("SELECT count(*) FROM samples")[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000, help=f"after {_WARM_UP_SAMPLES} to warm up")
    wanted, server = parser.parse_args().samples, Scripted()
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        fleet.start(policy=WITH_QUALITY)
        process = psutil.Process(fleet.agent("busy", server.url, interval_s=60).start().process.pid)
        wait_until(lambda: time.sleep(0.1) or (fleet.valid() and not fleet.node("busy").jobs), 180)
        assert fleet.valid()[0].provisional_context, "the scripted backend did not pass"
        readings: list[tuple[int, int, int, int]] = []
        while not readings or readings[-1][0] - readings[0][0] < wanted:
            if (samples := certify_again(fleet)) >= _WARM_UP_SAMPLES:
                readings.append((samples, process.memory_info().rss, process.num_fds(), process.num_threads()))
        [(runs,)] = fleet.rows("SELECT count(*) FROM runs")
    for samples, resident, files, threads in (*readings[: -1 : max(1, len(readings) // 5)], readings[-1]):
        print(f"After {samples} samples: {resident / MIB:.1f} MiB, {files} open files, {threads} threads.")
    print(f"Resident memory ended at {readings[-1][1] / readings[0][1]:.3f} of where it began; {runs} runs in all.")


if __name__ == "__main__":
    main()
