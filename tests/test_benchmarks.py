"""The benchmarks keep up with the code that they measure. Nothing is timed here."""

import importlib
import random
from pathlib import Path

import pytest

from benchmarks import fleet_kills, planning
from benchmarks.accelerator_time import PROFILES, climb, worker_on
from benchmarks.curves import MACHINES
from benchmarks.simulated import Accelerator
from benchmarks.simulated_batches import BatchingAccelerator
from ctxcert.facts import number_of
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.judge.climb.rehearsal import rehearse
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.policy.users import for_users
from tests.support.simulator import agentic

BENCHMARKS = sorted(path.stem for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py"))
LIBRARIES = {
    "curves",
    "fleet_agents",
    "fleet_echo",
    "fleet_seed",
    "fleet_versions",
    "noisy",
    "one_host",
    "placing",
    "simulated",
    "simulated_batches",
    "sweeps",
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_can_be_started(name):
    module = importlib.import_module(f"benchmarks.{name}")

    assert name in LIBRARIES or callable(module.main)


@pytest.mark.parametrize("as_modeld", [False, True])
def test_the_real_worker_climbs_a_ladder_on_a_simulated_machine(as_modeld):
    outcome = climb(Accelerator(MACHINES[0], as_modeld), agentic(1))

    assert outcome.verdict == (4096, 4096)


@pytest.mark.long
def test_a_dry_run_knows_what_the_waves_of_several_users_take():
    accelerator = BatchingAccelerator(MACHINES[4], recall=1, rng=random.Random(0))
    profile = for_users(PROFILES["agentic"], 4)

    with worker_on(accelerator) as worker:
        screened = planning.as_stored(
            planning.job(Evidence(accelerator.cell, profile, LEVEL_QUICK, []), worker.carry_out)[0]
        )
        screening_s = accelerator.busy_s
        planning.job(screened, worker.carry_out)

    assert rehearse(screened, screened.samples).estimate_s == pytest.approx(accelerator.busy_s - screening_s, rel=0.3)


@pytest.mark.parametrize(
    ("stored", "used", "problem"),
    [
        ({"a/0": 1.0, "a/1": 2.0}, ["a/0", "a/1"], None),
        ({"a/0": 1.0, "a/1": 2.0, "a/2": 3.0}, [], None),  # its agent was killed just after spooling it
        ({"a/0": 1.0}, [], "lost: 1"),
        ({"a/0": 1.0, "a/1": 9.0}, [], "lost: 1"),
        ({"a/0": 1.0, "a/1": 2.0, "b/0": 2.0}, [], "stored, but never taken as such: 1"),
        ({"a/0": 1.0, "a/1": 2.0}, ["a/0", "a/1", "a/1"], "counted twice: 1"),
        ({"a/0": 1.0, "a/1": 2.0}, ["a/0"], "left out of its record: 1"),
    ],
)
def test_the_check_after_kills_sees_each_loss_and_repeat(stored, used, problem):
    journal = ["begun a/0 1.0", "spooled a/0 1.0", "begun a/1 2.0", "spooled a/1 2.0", "begun a/2 3.0"]

    found = fleet_kills.problems(journal, stored, [used] if used else [])

    assert (problem in found) if problem else not found


def test_a_simulated_server_opens_no_window_that_its_memory_cannot_hold():
    windows = {machine.name: number_of(Accelerator(machine).cell.facts, "window_tokens") for machine in MACHINES}

    assert {name: window for name, window in windows.items() if window} == {"RTX 4090, 8B F16": 65536}
