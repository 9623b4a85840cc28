"""Accelerator time for the table of 1, 2 and 4 users, against three separate runs. Time is simulated.

The real worker and judge run at level `full`. The backend has four slots, reads prompts in batches of 512 tokens and
follows published curves for one user. Its behaviour with several users is a model, so the contexts that this prints
are not measurements of those machines.
"""

import argparse
import random
from collections.abc import Sequence
from typing import NamedTuple
from unittest import mock

from benchmarks.accelerator_time import PROFILES, RECALL, climb
from benchmarks.curves import MACHINES, Machine
from benchmarks.simulated_batches import BatchingAccelerator
from ctxcert.answers.lifecycle import claim_of
from ctxcert.text.units import format_tokens
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.record_pb2 import Record
from ctxcert_agent.workload import answers
from ctxcert_aggregator.policy.users import for_users, tiers_worth_trying
from tests.support.simulator import judge

NUMBERS = (1, 2, 4)


class Measured(NamedTuple):
    record: Record
    busy_s: float


def measure(machine: Machine, profile: Profile) -> Measured:
    # These answers never loop, and searching them for loops would take most of the benchmark's own time.
    with mock.patch.object(answers, "_longest_loop", return_value=(0, 0)):
        outcome = climb(BatchingAccelerator(machine, recall=RECALL, rng=random.Random(0)), profile)
    return Measured(judge(outcome.evidence), outcome.busy_s)


def as_table(machine: Machine, profile: Profile, one_user: Measured) -> list[Measured]:
    """Measure each number as `certify --users` does. Its run for one user is that of a separate command."""
    rows = [one_user]
    for users in NUMBERS[1:]:
        derived = for_users(profile, users)
        derived.tiers[:] = tiers_worth_trying(rows[-1].record)
        rows.append(measure(machine, derived))
    return rows


def _claims(rows: Sequence[Measured]) -> str:
    return "/".join(format_tokens(claim_of(row.record)) if claim_of(row.record) else "0" for row in rows)


def compare(machine: Machine, profile: Profile) -> str:
    separate = [measure(machine, for_users(profile, users)) for users in NUMBERS]
    table = as_table(machine, profile, separate[0])
    claims = _claims(table)
    if _claims(separate) != claims:
        claims += f", but {_claims(separate)} separately"
    table_s = sum(row.busy_s for row in table)
    separate_s = sum(row.busy_s for row in separate)
    minutes = "+".join(f"{row.busy_s / 60:.0f}" for row in table)
    return f"| {machine.name} | {claims} | {minutes} | {separate_s / 60:.0f} | {table_s / separate_s:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", choices=list(PROFILES), default="agentic")
    parser.add_argument("--machine", type=int, choices=range(len(MACHINES)), action="append", help="its position")
    options = parser.parse_args()
    print("| Machine | Context for 1/2/4 users | Minutes | Minutes of separate runs | Ratio |")
    print("|---" * 5 + "|")
    for position in options.machine or range(len(MACHINES)):
        print(compare(MACHINES[position], PROFILES[options.profile]), flush=True)


if __name__ == "__main__":
    main()
