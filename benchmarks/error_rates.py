"""How often the whole ladder is wrong, by seeded simulation against the real judge. Run from the checkout's root.

Each row is a kind of cell with tiers from 4k to 32k, and its figure is the share of ladders that grant 32k. The
ladders go round the five machines that the rules were not tuned on, with seeds that they were not tuned on either.

Unless a row says otherwise, each figure is at half its budget and jitter is log-normal at 3%. A stall adds 20 s or more
before first output. With 300 ladders, a share near 15% is uncertain by 4 points. With 100, one near a half is
uncertain by 10.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

from benchmarks import spot_checks
from benchmarks.curves import MACHINES, Machine
from benchmarks.noisy import Noise, NoisyCell
from benchmarks.placing import TOP, TUNED_ON, Row, profile_for
from ctxcert.v1.run_pb2 import STAGE_CONFIRM
from ctxcert.v1.sample_pb2 import PROBE_KIND_LOOKUP, PROBE_KIND_TWO_STEP
from ctxcert_aggregator.judge.climb.ladder import Ladder
from ctxcert_aggregator.judge.evidence import Climb
from ctxcert_aggregator.judge.tier import TOO_CLOSE
from ctxcert_aggregator.judge.turn_kinds import COLD, HISTORY, LOAD, SMALL, WARM


def _late_by_jitter(share: float) -> Row:
    cold = math.exp(-0.05 * NormalDist().inv_cdf(1 - share))
    name = f"Jitter 5%; cold turns late {share:.0%} of the time"
    return Row(name=name, noise=Noise(jitter=0.05), cold=cold, at_most=0.06)


def _uncached_stall(share: float) -> Row:
    noise = Noise(stalls=lambda kind, tier: share * (kind in (COLD, SMALL, LOAD)))
    return Row(name=f"{share:.0%} of cold turns stall, at any size", noise=noise, at_most=0.05)


def _deep_stall(of_kind: int, name: str, share: float, at_most: float | None) -> Row:
    noise = Noise(stalls=lambda kind, tier: share * (kind == of_kind and tier == TOP))
    return Row(name=f"{share:.0%} of {name} turns stall, only at depth", noise=noise, at_most=at_most)


def _heat(within_minutes: float) -> Callable[[float], float]:
    return lambda minutes: 1 + 0.3 * min(1, minutes / within_minutes)


def _bursts(name: str, burst_s: float) -> Row:
    return Row(name=f"4 times slower for 10% of the time, in bursts of {name}", noise=Noise(burst_s=burst_s))


def _recall(lookup: float, two_step: float) -> Row:
    noise = Noise(recall={PROBE_KIND_LOOKUP: lookup, PROBE_KIND_TWO_STEP: two_step})
    score = f"{lookup:.2f}" if lookup == two_step else f"{lookup:.2f} on look-ups and {two_step:.2f} on two-steps"
    return Row(name=f"Scores {score}, against a limit of 0.81", noise=noise)


ROWS = [
    *(_late_by_jitter(share) for share in (0.3, 0.1, 0.05)),
    *(_uncached_stall(share) for share in (0.3, 0.05)),
    _deep_stall(COLD, "cold", 0.3, at_most=0.2),
    _deep_stall(HISTORY, "history", 0.1, at_most=0.15),
    Row(
        name="5% of warm turns stall, and no probe does",
        noise=Noise(stalls=lambda kind, tier: 0.05 * (kind == WARM)),
        at_most=0.05,
    ),
    Row(
        name="Heat adds 30% within ten minutes, and crosses a budget",
        noise=Noise(heat=_heat(10)),
        cold=0.8,
        at_most=0.05,
    ),
    Row(name="Heat adds 30% within an hour, and crosses a budget", noise=Noise(heat=_heat(60)), cold=0.8, at_most=0.05),
    _bursts("10 s", 10),
    _bursts("60 s", 60),
    _bursts("10 min", 600),
    _deep_stall(COLD, "cold", 0.05, at_most=None),
    Row(name="Speed differs by 8% from day to day, with a margin of 12%", noise=Noise(day_deviation=0.08), cold=0.88),
    Row(name="Quiet", at_least=0.97),
    Row(name="Every figure 25% inside its budget", cold=0.75, warm=0.75, decode=0.75, at_least=0.97),
    Row(name="Heat adds 30% within ten minutes, and stays well inside", noise=Noise(heat=_heat(10)), at_least=0.97),
    Row(name="0.5% of requests stall", noise=Noise(stalls=lambda kind, tier: 0.005), at_least=0.9),
    Row(name="Jitter 5%; decode 14% inside its budget", noise=Noise(jitter=0.05), decode=0.86, at_least=0.9),
    Row(name="Jitter 5%; cold 14% inside its budget", noise=Noise(jitter=0.05), cold=0.86, at_least=0.5),
    *(_recall(score, score) for score in (0.9, 0.85, 0.8, 0.75)),
    _recall(0.99, 0.65),
]


@dataclass(frozen=True)
class Shares:
    granted: float
    too_close: float  # refused, and told that the top tier was too close to call


def _has_stepped_down(ladder: Ladder) -> bool:
    """Return whether the top tier has been refused. What becomes of the lower ones is not counted."""
    return ladder.stage == STAGE_CONFIRM and ladder.tier < TOP


def run_row(row: Row, machines: list[Machine], seeds: range) -> Shares:
    granted = 0
    too_close = 0
    for seed in seeds:
        machine = machines[seed % len(machines)]
        cell = NoisyCell(machine, profile_for(machine, row), row.noise, seed=(row.name, seed))
        _, ladder = cell.climb(until=_has_stepped_down)
        granted += ladder.highest(Climb.BOTH, confirmed=True) == TOP
        top = ladder.rungs[-1]
        too_close += top.tokens == TOP and any(check.finding.code == TOO_CLOSE for check in top.checks)
    return Shares(granted / len(seeds), too_close / len(seeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ladders", type=int, default=300, help="for each row with a goal; the others get a third")
    parser.add_argument("--tuning", action="store_true", help="use the machine and seeds that the rule was tuned on")
    parser.add_argument("--only", default="", help="run the rows whose names hold this text")
    options = parser.parse_args()
    machines = [TUNED_ON] if options.tuning else [machine for machine in MACHINES if machine != TUNED_ON]
    first_seed = 0 if options.tuning else 1_000_000
    print("| The cell | Ladders | Granted | Too close to the budget | Goal |")
    print("|---" * 5 + "|")
    all_met = True
    for row in ROWS:
        if options.only not in row.name:
            continue
        ladders = options.ladders if row.goal else math.ceil(options.ladders / 3)
        shares = run_row(row, machines, range(first_seed, first_seed + ladders))
        met = row.meets_goal(shares.granted)
        all_met = all_met and met
        goal = row.goal if met else f"{row.goal}: MISSED"
        print(f"| {row.name} | {ladders} | {shares.granted:.1%} | {shares.too_close:.1%} | {goal} |", flush=True)
    print()
    # Each of these ladders is followed by many days of small turns.
    seeds = range(first_seed, first_seed + math.ceil(options.ladders / 30))
    all_met = spot_checks.print_rows(machines, seeds, options.only) and all_met
    raise SystemExit(not all_met)


if __name__ == "__main__":
    main()
