"""100 agents that measure at once: the aggregator's processor time, and the delay of `Get`, against release 0.2.0.

    python -m benchmarks.fleet_busy

Every agent climbs the whole ladder of the profile `agentic` at level full. A turn states 6 s and takes `--turn-s`.
A reader asks about each node in turn, first while the agents are only connected and then while they measure.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import grpc

from benchmarks.fleet_versions import RELEASE, TODAY, VersionedFleet, fleet_of, node_names
from benchmarks.reads import GET, queries
from ctxcert.rpc.options import tls_options
from ctxcert.trust.identity import load_identity
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, Answer
from tests.support.command import wait_until

_BETWEEN_READS_S = 0.02
_READS_AT_A_TIME = 50
_IDLE_READS = 400
_LIMIT_S = 1200


class Result(NamedTuple):
    processor_s: float  # for each certificate
    samples: float  # likewise
    took_s: float
    idle_p99_ms: float
    busy_p99_ms: float


def _delays_ms(get: Callable[..., bytes], requests: Iterator[bytes], count: int) -> list[float]:
    delays = []
    for request in itertools.islice(requests, count):
        time.sleep(_BETWEEN_READS_S)
        started = time.perf_counter()
        reply = get(request, timeout=60)
        delays.append((time.perf_counter() - started) * 1000)
        assert Answer.FromString(reply).state == STATE_CERTIFIED
    return delays


def _p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100)[-1]


def measure(fleet: VersionedFleet, get: Callable[..., bytes], agents: int) -> Result:
    requests = itertools.cycle(queries(agents))
    _delays_ms(get, requests, agents)  # the first read of each node goes to the store
    started_s = fleet.processor_s()
    idle = _delays_ms(get, requests, _IDLE_READS)
    one_read_s = (fleet.processor_s() - started_s) / _IDLE_READS

    started = time.monotonic()
    started_s = fleet.processor_s()
    fleet.measure_afresh(node_names(agents))
    busy = []
    while fleet.count("jobs"):
        assert time.monotonic() - started < _LIMIT_S, "the fleet did not finish"
        busy += _delays_ms(get, requests, _READS_AT_A_TIME)
    used_s = fleet.processor_s() - started_s - one_read_s * len(busy)
    assert fleet.count(f"records WHERE sequence > {agents}") == agents
    assert fleet.count(f"records WHERE sequence > {agents} AND certified_context > 0") > agents * 0.9
    return Result(
        processor_s=used_s / agents,
        samples=fleet.count("samples") / agents,
        took_s=time.monotonic() - started,
        idle_p99_ms=_p99(idle),
        busy_p99_ms=_p99(busy),
    )


def run(version: str, agents: int, turn_s: float) -> Result:
    with fleet_of(version) as fleet:
        fleet.seed(agents, max_runs=agents)
        fleet.start_aggregator()
        fleet.start_agents(node_names(agents), turn_s)
        wait_until(lambda: fleet.count("nodes WHERE connected = 1") == agents, 120)
        reader = load_identity(fleet.folder / "reader", "")
        with grpc.secure_channel(reader.address, reader.credentials, tls_options()) as channel:
            result = measure(fleet, channel.unary_unary(GET), agents)
    print(
        f"{version}: {result.processor_s:.2f} s of processor time and {result.samples:.0f} samples for a certificate;"
        f" all in {result.took_s:.0f} s; Get p99 {result.idle_p99_ms:.1f} ms idle and {result.busy_p99_ms:.1f} ms busy",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=100)
    parser.add_argument("--turn-s", type=float, default=0.1)
    given = parser.parse_args()
    today = run(TODAY, given.agents, given.turn_s)
    release = run(RELEASE, given.agents, given.turn_s)
    print(f"Processor time: {today.processor_s / release.processor_s:.2f} of {RELEASE}'s (goal: 0.33).")
    print(f"Get p99: {today.busy_p99_ms / today.idle_p99_ms:.1f} times its idle value (goal: 4).")


if __name__ == "__main__":
    main()
