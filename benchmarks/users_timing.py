"""The error of first output with 8 users against that with one, in one run. Run from the checkout's root.

An error is the worker's figure for a warm turn less the scripted server's own: from having read the request to writing
the first token. The server has a process of its own, and runs with one user and with eight take turns. With
`--contenox`, the error includes the wait for contenox's 200 ms poll.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import tempfile
import urllib.request
from collections import defaultdict
from pathlib import Path

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.policy_pb2 import Budget, Workload
from ctxcert.v1.run_pb2 import Run, Step
from ctxcert_agent.target import Target
from ctxcert_agent.worker.assignment import Assignment
from ctxcert_agent.worker.measure import carry_out
from ctxcert_aggregator.judge.samples.percentiles import percentiles
from tests.support.scripted import Scripted

USERS = 8
FIRST_OUTPUT_MS = 100
DECODE_MS = 20
PATIENT = Budget(first_output_ms=60_000, turn_ms=60_000)


def serve(urls: "multiprocessing.Queue[str]") -> None:
    """Run a server that gives its own first-output times at /times, in order for each nonce."""

    def times() -> dict[str, list[float]]:
        by_nonce = defaultdict(list)
        for turn in server.turns:
            if turn.is_timed:
                nonce = next(word for word in turn.messages[0]["content"].split() if word.isdigit())
                by_nonce[nonce].append((turn.first_output_at - turn.received_at) * 1000)
        return by_nonce

    server = Scripted(after_role_ms=FIRST_OUTPUT_MS, decode_ms=DECODE_MS, more_routes={"/times": times})
    urls.put(server.url)
    server.closing.wait()


def errors_ms(url: str, users: int, turns: int, contenox: Path | None, folder: Path) -> list[float]:
    """Return the error of each warm turn in one run, in which every user takes so many."""
    run = Run(
        tier_tokens=1024,
        workload=Workload(output_tokens=16, suffix_tokens=48, history_turns=2, users=users),
        steps=[Step(kind=pb.TURN_KIND_WARM, count=turns)],
        cold_cutoff=PATIENT,
        warm_cutoff=PATIENT,
        untimed_limit_ms=60_000,
    )
    assignment = Assignment(
        run=run,
        cell=Cell(id="cell", facts={"contenox_version": {"text": "v1.0.0"}}),
        target=Target(url, "llama-server", "scripted", contenox=contenox),
        pids=[],
        cache_dir=folder,
        scratch=Path(tempfile.mkdtemp(dir=folder)),
    )
    samples: list[pb.Sample] = []
    if error := asyncio.run(carry_out(assignment, samples.append)):
        raise SystemExit(error.message)
    with urllib.request.urlopen(f"{url}/times") as answer:
        own_ms = json.load(answer)
    warm = [sample for sample in samples if sample.kind == pb.TURN_KIND_WARM]
    return [sample.first_output_ms - own_ms[sample.nonce].pop(0) for sample in warm]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenox", type=Path, help="send the turns through this contenox v1.0.0, and not raw")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--turns", type=int, default=10, help="of each user in a round")
    options = parser.parse_args()
    urls: multiprocessing.Queue[str] = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(urls,), daemon=True).start()
    url = urls.get()
    errors: dict[int, list[float]] = {1: [], USERS: []}
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(options.rounds):
            for users, found in errors.items():
                found += errors_ms(url, users, options.turns, options.contenox, Path(folder))
    print("| Users | Turns | Median error, ms | p95 | Least |")
    print("|---" * 5 + "|")
    for users, found in errors.items():
        spread = percentiles(found)
        print(f"| {users} | {len(found)} | {statistics.median(found):.2f} | {spread.p95:.2f} | {min(found):.2f} |")
    print(f"Ratio of the medians: {statistics.median(errors[USERS]) / statistics.median(errors[1]):.2f}")


if __name__ == "__main__":
    main()
