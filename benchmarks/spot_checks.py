"""How often spot checks are wrong, by seeded simulation against the real judge. Run from the checkout's root.

Each cell climbs the ladder, on one of the five machines that the rules were not tuned on. Each record of the top tier
then gets 20 lives, each with its own noise. In a life it is checked 144 times a day, with no check skipped. A row's
figure is the share of lives that end with the top tier.

A cell that loses the tier, and should lose it, is measured again at a quiet time. It counts as keeping the tier if that
wins it back. The ladders of the first two rows meet no burst. The waking GPU is a model; no real one was measured.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from benchmarks import placing
from benchmarks.curves import MACHINES, Machine
from benchmarks.noisy import Noise, NoisyCell, Times
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert.v1.run_pb2 import Run
from ctxcert.v1.sample_pb2 import ENDING_LENGTH, Sample
from ctxcert_aggregator.judge.climb.ladder import Ladder, climb_ladder
from ctxcert_aggregator.judge.evidence import Climb
from ctxcert_aggregator.judge.record.issue import issue_record
from ctxcert_aggregator.judge.turn_kinds import SMALL
from ctxcert_aggregator.rules import spot_checks as rules
from tests.support.simulator import NOW

CHECKS_PER_DAY = 144
LIVES = 20
# The aggregator looks after every check. A look covers every stretch in two days, so one a day sees them all.
_CHECKS_PER_LOOK = 144
_LONGEST_USE_MS = 20 * 60_000


@dataclass(frozen=True, kw_only=True)
class Row(placing.Row):
    days: int
    ladder_noise: Noise | None = None  # where it differs from the noise that the checks meet
    drift: float = 1  # how much slower the cell is once it has been certified
    lost_ms: float = 0  # at every check


def _bursts(name: str, burst_s: float, ladder_noise: Noise | None = None) -> Row:
    name = f"4 times slower for 10% of the time, in bursts of {name}"
    return Row(name=name, noise=Noise(burst_s=burst_s), ladder_noise=ladder_noise, days=1, at_most=0.05)


def _sound(name: str, noise: Noise, **more: object) -> Row:
    return Row(name=name, noise=noise, days=15, at_least=0.97, **more)


ROWS = [
    # A ladder seldom misses short bursts, so these two stand for the lucky ones that did.
    _bursts("10 s", 10, ladder_noise=Noise()),
    _bursts("60 s", 60, ladder_noise=Noise()),
    _bursts("10 min", 600),
    Row(name="Becomes 25% slower, with decode 14% inside its budget", decode=0.86, drift=1.25, days=1, at_most=0.05),
    _sound("Jitter 5%; decode 14% inside its budget", Noise(jitter=0.05), decode=0.86),
    _sound("0.5% of requests stall", Noise(stalls=lambda kind, tier: 0.005)),
    _sound("Heat adds up to 30%, and stays well inside", Noise(heat=lambda minutes: 1 + 0.03 * min(10, minutes))),
    _sound("A waking GPU: even the second turn is 10% slower and 100 ms late", Noise(), drift=1.1, lost_ms=100),
    _sound("Becomes 25% slower, and stays well inside", Noise(), drift=1.25),
]


class _CheckedCell(NoisyCell):
    """A noisy cell that lives on after its ladder."""

    def check(self, quiet: Times, row: Row) -> Sample:
        """Wait for the next check, and return what the aggregator keeps of it: the times of its second turn."""
        self.now_ms += 1000 * rules.pause_s(CHECKS_PER_DAY, self._rng.random())
        self.load_ms = self._rng.uniform(0, _LONGEST_USE_MS)  # users may have warmed it up
        times = self._with_noise(quiet, SMALL, None)
        first_output_ms = times.first_output_ms * row.drift + row.lost_ms
        sample = Sample(
            ending=ENDING_LENGTH,
            first_output_ms=first_output_ms,
            prefill_ms=first_output_ms,
            decode_ms_per_token=times.decode_ms_per_token * row.drift,
        )
        sample.started_at.seconds = int(self.now_ms / 1000)
        return sample

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self.now_ms / 1000, UTC)


def _quiet_small_turn(machine: Machine, profile: Profile, run: Run) -> Times:
    sample = next(NoisyCell(machine, profile, Noise(jitter=0), seed=0).carry_out(run))
    return Times(sample.first_output_ms, sample.decode_ms_per_token, sample.completion_tokens, sample.prefilled_tokens)


@dataclass
class Counts:
    granted: int = 0  # the ladders that gave the top tier
    lives: int = 0  # the periods of checks that followed them
    kept: int = 0  # the lives at whose end the cell had that tier

    @property
    def share(self) -> float:
        return self.kept / self.lives if self.lives else 0


def run_row(row: Row, machines: Sequence[Machine], seeds: range, lives: int = LIVES) -> Counts:
    """Climb a ladder for each seed. A ladder costs more than its checks, so each record is given several lives."""
    counts = Counts()
    for seed in seeds:
        machine = machines[seed % len(machines)]
        profile = placing.profile_for(machine, row)
        evidence, ladder = NoisyCell(machine, profile, row.ladder_noise or row.noise, seed=(row.name, seed)).climb()
        if not _has_top_tier(ladder):
            continue
        counts.granted += 1
        record = issue_record(evidence, "node", NOW)
        quiet = _quiet_small_turn(machine, profile, rules.run_for(record, evidence))
        # A cell that should be refused is measured again in a quiet spell, so that only the checks can refuse it.
        again = NoisyCell(machine, profile, Noise(), seed=seed).climb()[0] if row.at_most else None
        for life in range(lives):
            cell = _CheckedCell(machine, profile, row.noise, seed=(row.name, seed, life))
            refuting = _refuting_checks(cell, record, quiet, row)
            counts.lives += 1
            if refuting is None or (again and _has_top_tier(climb_ladder(replace(again, spots=refuting)))):
                counts.kept += 1
    return counts


def _has_top_tier(ladder: Ladder) -> bool:
    return ladder.highest(Climb.BOTH, confirmed=True) == placing.TOP


def _refuting_checks(cell: _CheckedCell, record: Record, quiet: Times, row: Row) -> list[Sample] | None:
    """Check a cell for the row's days. Return the checks at the moment they contradict its record, if they ever do."""
    # A cell that should be refused gets every look, so that it is measured again on the least evidence.
    checks_per_look = _CHECKS_PER_LOOK if row.at_most is None else 1
    checks: list[Sample] = []
    for _ in range(row.days * CHECKS_PER_DAY // checks_per_look):
        new = [cell.check(quiet, row) for _ in range(checks_per_look)]
        checks = rules.still_recent([*checks, *new], cell.now)
        if rules.contradiction(record, checks):
            return checks
    return None


def print_rows(machines: Sequence[Machine], seeds: range, only: str = "") -> bool:
    """Print the table of the rows whose names hold `only`, and return whether each met its goal."""
    print("| The cell | Days of checks | Ladders that grant the top tier | Lives that end with it | Goal |")
    print("|---" * 5 + "|")
    all_met = True
    for row in ROWS:
        if only not in row.name:
            continue
        counts = run_row(row, machines, seeds)
        met = row.meets_goal(counts.share)
        all_met = all_met and met
        goal = row.goal if met else f"{row.goal}: MISSED"
        granted = f"{counts.granted} of {len(seeds)}"
        kept = f"{counts.kept} of {counts.lives} ({counts.share:.1%})"
        print(f"| {row.name} | {row.days} | {granted} | {kept} | {goal} |", flush=True)
    return all_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ladders", type=int, default=10, help="for each row")
    parser.add_argument("--only", default="", help="run the rows whose names hold this text")
    options = parser.parse_args()
    machines = [machine for machine in MACHINES if machine != placing.TUNED_ON]
    all_met = print_rows(machines, range(1_000_000, 1_000_000 + options.ladders), options.only)
    raise SystemExit(not all_met)


if __name__ == "__main__":
    main()
