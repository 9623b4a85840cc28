"""How often borrowed evidence misleads, and what it saves, by seeded simulation against the real judge.

Run from the checkout's root. It prints four tables:

stored: how often fresh turns agree with the stored samples, on cells that are far inside their budgets.
renewals: how often one round is enough, for the node itself and for an identical one. Spot checks are left out.
quality: identical nodes that each climb the whole ladder, with the probes of those before them. Each row has `--cells`
single nodes, and a tenth as many fleets of 30.
cost: the real worker's accelerator time for a renewal and for an identical node's first record, on six machines under
three profiles. It is a share of what release 0.2.0 takes for its ladder in the same run. The full confirmation every
60 days is not counted.

In the first two, the cells go round the six machines. With 30 cells to a row, a share near a half is uncertain by 18
points, and one of 0% or 100% by 10.
"""

import argparse
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchmarks.accelerator_time import PROFILES, RECALL, climb
from benchmarks.against_release import measure_release
from benchmarks.curves import MACHINES, Machine
from benchmarks.noisy import Noise, NoisyCell
from benchmarks.placing import TOP, Row, profile_for
from benchmarks.simulated import Accelerator, worker_on
from ctxcert.v1.bundle_pb2 import Basis, PooledProbes
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK, Level, Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import Run
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.climb import stored
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.climb.plan import next_run
from ctxcert_aggregator.judge.evidence import Evidence, PastRun
from ctxcert_aggregator.judge.record.issue import issue_record
from ctxcert_aggregator.judge.samples import pool
from ctxcert_aggregator.judge.samples.probes import PROBE_KINDS
from ctxcert_aggregator.judge.samples.sources import PROBES, source_in
from ctxcert_aggregator.judge.turn_kinds import COLD, SMALL
from tests.support.simulator import NOW, known_cell

_DAY_MS = 86_400_000
CarryOut = Callable[[Run], Iterator[Sample] | list[Sample]]


def _heat(minutes: float) -> float:
    return 1 + 0.3 * min(1, minutes / 10)


def _scoring(score: float) -> Noise:
    return Noise(recall=dict.fromkeys(PROBE_KINDS, score))


# What a confirmed cell was, and what it is when its round is taken.
_NEAR_BUDGET = Row(name="", cold=0.8)
RENEWALS = {
    "Unchanged, jitter 3%": (Row(name=""), Noise()),
    "Unchanged, jitter 5%": (Row(name="", noise=Noise(jitter=0.05)), Noise(jitter=0.05)),
    "Unchanged, and cold turns 20% inside their budget": (_NEAR_BUDGET, Noise()),
    "10% slower": (Row(name=""), Noise(slower=1.1)),
    "20% slower": (Row(name=""), Noise(slower=1.2)),
    "Heat now adds 30% within ten minutes, and crosses a budget": (_NEAR_BUDGET, Noise(heat=_heat)),
    "30% of cold turns now stall, at any size": (
        Row(name=""),
        Noise(stalls=lambda kind, tier: 0.3 * (kind in (COLD, SMALL))),
    ),
    "The score fell from 0.95 to 0.60": (Row(name=""), _scoring(0.6)),
}
RECHECKS = {
    "Unchanged, jitter 3%": (0.03, 1),
    "Unchanged, jitter 10%": (0.1, 1),
    "20% slower": (0.03, 1.2),
    "50% slower": (0.03, 1.5),
}


def with_run(evidence: Evidence, run: Run, carry_out: CarryOut) -> Evidence:
    run.id = str(len(evidence.runs))
    return replace(evidence, samples=[*evidence.samples, *carry_out(run)], runs=[*evidence.runs, PastRun(run)])


def take_round(evidence: Evidence, carry_out: CarryOut) -> tuple[Evidence, bool]:
    """Do what a renewal asks. Return the evidence, and whether it did without the full ladder."""
    while (ladder := climb_ladder(evidence)).basis and (run := next_run(evidence, ladder)):
        evidence = with_run(evidence, run, carry_out)
    return evidence, ladder.basis is not None


def recheck(evidence: Evidence, carry_out: CarryOut) -> tuple[Evidence, stored.Disagreement | None]:
    """Begin a new job on this evidence, and take the fresh turns that it asks for."""
    runs = [replace(past, earlier_job=True) for past in evidence.runs]
    evidence = replace(evidence, runs=runs, stored_runs=len(runs))
    while isinstance(outcome := stored.recheck(evidence), Run):
        evidence = with_run(evidence, outcome, carry_out)
    return evidence, outcome


def nothing_yet(profile: Profile, level: Level.ValueType = LEVEL_FULL, **lent: object) -> Evidence:
    return Evidence(known_cell(), profile, level, [], **lent)


def later(cell: NoisyCell, days: float) -> NoisyCell:
    cell.now_ms += days * _DAY_MS
    return cell


def confirmed(row: Row, cells: int) -> list[tuple[Machine, Record]]:
    """Return the records of those cells that their first ladder certifies at the top tier."""
    found = []
    for seed, machine in zip(range(cells), itertools.cycle(MACHINES)):
        evidence, _ = NoisyCell(machine, profile_for(machine, row), row.noise, ("first", seed)).climb()
        found.append((machine, issue_record(evidence, "first", NOW)))
    return [(machine, record) for machine, record in found if record.certified_context == TOP]


def share_renewed(bases: Sequence[tuple[Machine, Record]], noise: Noise, of_other_node: bool) -> float:
    renewed = 0
    for seed, (machine, record) in enumerate(bases):
        cell = later(NoisyCell(machine, record.profile, noise, ("round", seed)), days=15)
        basis = Basis(record=record, of_other_node=of_other_node)
        renewed += take_round(nothing_yet(record.profile, basis=basis), cell.carry_out)[1]
    return renewed / len(bases)


def share_agreeing(jitter: float, slower: float, level: Level.ValueType, cells: int) -> float:
    agreeing = 0
    for seed, machine in zip(range(cells), itertools.cycle(MACHINES)):
        profile = profile_for(machine, Row(name="", cold=0.3, warm=0.3, decode=0.3))
        evidence, _ = NoisyCell(machine, profile, Noise(jitter=jitter), seed).climb(nothing_yet(profile, level))
        cell = later(NoisyCell(machine, profile, Noise(jitter=jitter, slower=slower), ("fresh", seed)), days=0.5)
        agreeing += recheck(evidence, cell.carry_out)[1] is None
    return agreeing / cells


def measure_in_turn(noises: Sequence[Noise], seed: object) -> list[Record]:
    """Return the records of identical nodes that each climb the whole ladder, with the probes of those before."""
    profile = profile_for(MACHINES[0], Row(name=""))
    profile.tiers[:] = [TOP]
    profile.least_load_s = 0
    records: list[Record] = []
    series: list[PooledProbes] = []
    for number, noise in enumerate(noises, start=1):
        cell = NoisyCell(MACHINES[0], profile, noise, (seed, number))
        evidence, _ = cell.climb(nothing_yet(profile, pool=list(series)))
        records.append(issue_record(evidence, f"node{number}", NOW))
        records[-1].sequence = number
        series.append(PooledProbes(source=source_in(PROBES, records[-1]), scores=pool.own_scores(evidence)))
    return records


def print_stored(cells: int) -> None:
    print("| The cell since | Agrees with a quick pass | Agrees with a confirmation |\n|---|---|---|")
    for name, (jitter, slower) in RECHECKS.items():
        quick, full = (share_agreeing(jitter, slower, level, cells) for level in (LEVEL_QUICK, LEVEL_FULL))
        print(f"| {name} | {quick:.0%} | {full:.0%} |", flush=True)


def print_renewals(cells: int) -> None:
    print("| The cell since its confirmation | Renewed | Lent to an identical node |\n|---|---|---|")
    bases = {}
    for name, (row, noise) in RENEWALS.items():
        key = (row.cold, row.noise.jitter)
        if key not in bases:
            bases[key] = confirmed(row, cells)
        own, other = (share_renewed(bases[key], noise, of_other_node) for of_other_node in (False, True))
        print(f"| {name} | {own:.0%} | {other:.0%} |", flush=True)


def print_quality(cells: int) -> None:
    nodes = 30
    print(f"| Score, against a limit of 0.81 | The first node passes | The last 10 of {nodes} pass |\n|---|---|---|")
    fleets = {f"{score:.2f}": [_scoring(score)] * nodes for score in (0.9, 0.85, 0.8, 0.77)}
    fleets["0.70 on the last 10, and 0.95 on the others"] = [_scoring(0.95)] * (nodes - 10) + [_scoring(0.7)] * 10
    for name, noises in fleets.items():
        runs = [measure_in_turn(noises, seed) for seed in range(max(1, cells // 10))]
        first = [measure_in_turn(noises[-1:], ("alone", seed))[0] for seed in range(cells)]
        last = [record for records in runs for record in records[-10:]]
        alone, pooled = (statistics.mean(bool(each.certified_context) for each in group) for group in (first, last))
        print(f"| {name} | {alone:.0%} | {pooled:.0%} |", flush=True)


def round_s(machine: Machine, record: Record, seed: int, of_other_node: bool) -> float:
    """Return the accelerator time of the real worker for a round, and for the full ladder too if that disagrees."""
    accelerator = Accelerator(machine, False, RECALL, random.Random(f"round {seed}"))
    basis = Basis(record=record, of_other_node=of_other_node)
    evidence = Evidence(accelerator.cell, record.profile, LEVEL_FULL, [], first_document=1000, basis=basis)
    with worker_on(accelerator) as worker:
        while run := next_run(evidence, climb_ladder(evidence)):
            evidence = with_run(evidence, run, worker.carry_out)
    return accelerator.busy_s


def print_cost(cells: int) -> None:
    seeds = max(1, cells // 100)
    print("| Machine | Profile | Renewal, minutes | Of 0.2.0 | Identical node, of 0.2.0 |\n|---|---|---|---|---|")
    shares: dict[bool, list[float]] = {False: [], True: []}
    pairs = itertools.product(PROFILES.values(), MACHINES)
    for (profile, machine), (released_s, _) in zip(pairs, measure_release(seeds), strict=True):
        outcomes = [climb(Accelerator(machine, False, RECALL, random.Random(seed)), profile) for seed in range(seeds)]
        records = [issue_record(outcome.evidence, "first", NOW) for outcome in outcomes]
        for of_other_node, found in shares.items():
            times_s = [round_s(machine, record, seed, of_other_node) for seed, record in enumerate(records)]
            found.append(statistics.mean(times_s) / released_s)
        own, other = shares[False][-1], shares[True][-1]
        print(
            f"| {machine.name} | {profile.name} | {own * released_s / 60:.1f} | {own:.3f} | {other:.2f} |", flush=True
        )
    for name, found in zip(("Renewal", "Identical node"), shares.values(), strict=True):
        print(f"{name}: median {statistics.median(found):.3f}, from {min(found):.3f} to {max(found):.3f}.")


def main() -> None:
    tables = {"stored": print_stored, "renewals": print_renewals, "quality": print_quality, "cost": print_cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=120, help="for each row")
    parser.add_argument("--only", choices=list(tables), action="append")
    options = parser.parse_args()
    for name in options.only or tables:
        tables[name](options.cells)
        print()


if __name__ == "__main__":
    main()
