"""A small ladder against the two sweeps, on the real engine. Run from the checkout's root.

The frugal sweep is taken in full. The fixed one is worked out from it, by giving each tier's further cold turns the
mean time of its first five.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks import sweeps
from benchmarks.one_host import busy_s, certify, demo_engine
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.sample_pb2 import TURN_KIND_COLD, Sample
from ctxcert_agent.callers.chain import Chain
from ctxcert_agent.cells.describe import find_cell
from ctxcert_agent.target import Target
from ctxcert_agent.worker.assignment import Assignment
from ctxcert_agent.worker.measure import measure
from ctxcert_aggregator.policy.file import load_policy
from tests.support.command import write_policy

# Small turns, so that it ends in minutes on a CPU. Quality is checked as in the demo.
POLICY = {"tiers": [512, 768, 1024], "suffix_tokens": 32, "quality.floor": 0.5, "quality.keep": 0.6}


async def frugal_sweep(url: str, profile: Profile, folder: Path) -> list[Sample]:
    found, samples = await find_cell(Target(url), folder), list[Sample]()
    for run in sweeps.runs(found.cell, profile, sweeps.FRUGAL_COLD_TURNS):
        assignment = Assignment(run, found.cell, found.target, found.pids, folder, folder)
        await measure(assignment, Chain(None), "", samples.append)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    with demo_engine(1024, parser.parse_args().threads) as url, tempfile.TemporaryDirectory() as folder:
        policy = write_policy(folder, POLICY)
        [profile] = load_policy(policy).values()
        ours = certify(Path(folder) / "state", "--url", url, "--raw", "--policy", policy)
        swept = asyncio.run(frugal_sweep(url, profile, Path(folder)))
    ours_s, frugal_s = busy_s(ours.samples), busy_s(swept)
    cold_s = busy_s([sample for sample in swept if sample.kind == TURN_KIND_COLD])
    fixed_s = frugal_s + cold_s * (sweeps.FIXED_COLD_TURNS / sweeps.FRUGAL_COLD_TURNS - 1)
    probing_s = busy_s([sample for sample in ours.samples if sample.HasField("probe")])
    verdict = ours.record["cold_context"], ours.record["warm_context"]
    print(ours.record["summary"])
    print(f"Cold and warm context: {verdict} by the ladder, {sweeps.verdict(profile, swept)} by the sweep.")
    print(f"The ladder took {ours_s:.0f} s, {probing_s:.0f} s of it for probes and edits.")
    print(f"That is {ours_s / fixed_s:.2f} of the fixed sweep and {ours_s / frugal_s:.2f} of the frugal one.")


if __name__ == "__main__":
    main()
