"""Certificate reads against a bare grpc.aio echo server, in alternating rounds.

    python -m benchmarks.reads

The aggregator holds 1,000 certified nodes, and is asked about each in turn. The echo server gets the same queries.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.fleet_echo import METHOD, echo_server
from benchmarks.fleet_seed import DIGEST, seed
from ctxcert.trust.identity import Identity
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, Answer
from ctxcert.v1.certificate_service_pb2 import Query
from tests.support.fleet_processes import Fleet

GET = "/ctxcert.v1.CertificateService/Get"
_IN_FLIGHT = 32


def queries(nodes: int) -> list[bytes]:
    return [Query(node=f"n{n}", model_digest=DIGEST, backend="modeld").SerializeToString() for n in range(nodes)]


async def load(identity: Identity, method: str, requests: list[bytes], calls: int) -> tuple[float, bytes]:
    """The seconds taken, and the last reply. Nothing is parsed, so that the client is the least of a limit."""
    waiting = itertools.islice(itertools.cycle(requests), calls)

    async def caller() -> None:
        for request in waiting:
            await rpc(request)

    async with identity.channel() as channel:
        rpc = channel.unary_unary(method)
        await channel.channel_ready()
        started = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(_IN_FLIGHT)))
        return time.perf_counter() - started, await rpc(requests[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--calls", type=int, default=10_000, help="in each of five rounds")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Fleet(Path(folder)) as fleet:
        reader, requests = seed(fleet, given.nodes)["reader"], queries(given.nodes)
        fleet.start_aggregator()
        with echo_server(fleet.aggregator.state) as (address, pid):
            servers = {"echo": (reader.at([address]), METHOD, pid), "Get": (reader, GET, fleet.aggregator.process.pid)}
            first_s, reply = asyncio.run(load(reader, GET, requests, given.nodes))
            assert Answer.FromString(reply).state == STATE_CERTIFIED
            rates, costs = ({name: [] for name in servers} for _ in range(2))
            for _, (name, (identity, method, pid)) in itertools.product(range(5), servers.items()):
                before = sum(psutil.Process(pid).cpu_times()[:2])
                rates[name].append(given.calls / asyncio.run(load(identity, method, requests, given.calls))[0])
                costs[name].append((sum(psutil.Process(pid).cpu_times()[:2]) - before) / given.calls)
    rate, cost = ({name: statistics.median(each[name]) for name in servers} for each in (rates, costs))
    for name in servers:
        print(f"{name:4}  {rate[name]:6.0f} calls/s  {cost[name] * 1e6:4.0f} us of the server's CPU each")
    print(f"An answer has {len(reply)} bytes. The first read of each node ran at {given.nodes / first_s:.0f} calls/s.")
    print(f"Get reaches {rate['Get'] / rate['echo']:.2f} of the echo's rate (goal: 0.70),", end=" ")
    print(f"and {cost['echo'] / cost['Get']:.2f} of its calls per second of CPU.")


if __name__ == "__main__":
    main()
