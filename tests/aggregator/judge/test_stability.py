"""The gate `stability` on time and memory. It is tried after every sample, so a sound cell may fail on no prefix."""

import itertools
import random

import pytest

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.run_pb2 import Run
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.evidence import FAIL, Evidence
from ctxcert_aggregator.judge.gates import stability
from ctxcert_aggregator.judge.tier import Tier
from ctxcert_aggregator.judge.turn_kinds import COLD, WARM
from ctxcert_aggregator.rules import outcomes
from tests.support.simulator import agentic, judge, known_cell, turn
from tests.support.unsteady import Node

GIB = 2**30
SEEDS = [pytest.param(1, id="one seed"), pytest.param(10, id="many seeds", marks=pytest.mark.long)]


def profile(budget_ms=40_000, least_load_s=0):
    made = agentic(1, quality=False)
    made.warm.turn_ms = made.warm.first_output_ms = budget_ms
    made.least_load_s = least_load_s
    return made


def timed_by(time_ms, jitter=0, seed=0):
    """Return a change that gives each warm turn the time for its number."""
    numbers, rng = itertools.count(), random.Random(seed)

    def change(sample):
        if sample.kind == WARM:
            sample.turn_ms = time_ms(next(numbers), rng) * rng.lognormvariate(0, jitter)
            sample.first_output_ms = sample.turn_ms / 6

    return change


def verdicts_on_prefixes(change, used_profile, turns=80):
    """Return the verdicts of both rows after each of so many warm turns."""
    run = Run(tier_tokens=4096, workload=used_profile.workload)
    cell, samples, verdicts = known_cell(), [], set()
    for _ in range(turns):
        samples = [*samples, turn(run, WARM)]
        change(samples[-1])
        tier = Tier.unreached(Evidence(cell, used_profile, LEVEL_FULL, samples), 4096)
        verdicts |= {found.verdict for found in (stability.check(tier), stability.threat_to_budget(tier)) if found}
    return verdicts


def ramp(start, end, first, last):
    return lambda number, rng=None: start + (end - start) * min(1, max(0, (number - first) / (last - first)))


SOUND_TIMES = {
    "busy host": (ramp(420, 792, 0, 65), 0.03, 60_000),
    "busy host, at once": (ramp(420, 792, 30, 31), 0.1, 60_000),
    "demo beside other work": (ramp(1330, 2130, 0, 65), 0.1, 7000),
    "stalls": (lambda number, rng: 6000 + 20_000 * (rng.random() < 0.005), 0.03, 40_000),
    "two stalls in a row": (lambda number, rng: 6000 + 20_000 * (number in (63, 64)), 0.03, 40_000),
    "jitter of 30%": (lambda number, rng: 6000, 0.3, 40_000),
    "heat": (ramp(6000, 7800, 10, 60), 0.05, 12_000),
    "a doubling, with jitter": (ramp(3000, 6000, 30, 31), 0.3, 60_000),
    "a burst of 20 turns": (lambda number, rng: 6000 * (4 if 30 <= number < 50 else 1), 0.03, 60_000),
    "tiny turns": (ramp(20, 200, 30, 31), 0.03, 60_000),
}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", SOUND_TIMES)
def test_no_prefix_of_a_sound_series_fails(name, seeds):
    time_ms, jitter, budget_ms = SOUND_TIMES[name]

    for seed in range(seeds):
        assert FAIL not in verdicts_on_prefixes(timed_by(time_ms, jitter, seed), profile(budget_ms))


@pytest.mark.parametrize("name", ["busy host", "busy host, at once", "demo beside other work", "a burst of 20 turns"])
def test_a_sound_cell_that_slows_down_is_certified(name):
    time_ms, jitter, budget_ms = SOUND_TIMES[name]

    record = judge(Node(profile(budget_ms)).measure(timed_by(time_ms, jitter)))

    assert claim_of(record) == 4096, record.summary


def test_a_burst_of_ten_minutes_at_the_end_is_waited_out():
    change = timed_by(lambda number, rng: 12_000 if 55 <= number < 105 else 3000)

    record = judge(Node(profile(180_000, least_load_s=600)).measure(change))

    assert claim_of(record) == 4096, record.summary
    assert record.tiers[0].warm.turn_ms.count > 105


@pytest.mark.parametrize(("least_load_s", "asks_for_more"), [(600, True), (0, False)])
def test_a_burst_is_watched_however_many_quick_turns_the_load_takes(least_load_s, asks_for_more):
    used_profile = profile(least_load_s=least_load_s)
    run = Run(tier_tokens=4096, workload=used_profile.workload)
    samples = [turn(run, WARM, turn_ms=300)] * 1600 + [turn(run, WARM, turn_ms=1200)] * 3

    finding = stability.check(Tier.unreached(Evidence(known_cell(), used_profile, LEVEL_FULL, samples), 4096))

    assert "may only be temporary" in finding.sentence
    assert bool(finding.need) == asks_for_more


RUNAWAY_TIMES = {
    "early step": ramp(6000, 27_000, 12, 13),
    "step": ramp(6000, 27_000, 32, 33),
    "step of quick turns": ramp(420, 1890, 32, 33),
    "late step": ramp(6000, 27_000, 55, 56),
    "late rise": ramp(6000, 29_400, 45, 64),
    "steady rise": ramp(6000, 29_400, 0, 64),
}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", RUNAWAY_TIMES)
def test_a_jump_that_lasts_fails_inside_a_loose_budget(name, seeds):
    for seed in range(seeds):
        evidence = Node(profile(180_000, least_load_s=600)).measure(timed_by(RUNAWAY_TIMES[name], 0.1, seed))

        fault = outcomes.lowest_fault(climb_ladder(evidence))
        assert "at 4k, the server was not stable (gate stability). Warm turn time rose from" in fault.reason
        assert claim_of(judge(evidence)) == 0


@pytest.mark.parametrize("figure", ["turn_ms", "first_output_ms"])
def test_a_doubling_near_the_budget_fails_this_profile_only(figure):
    numbers = itertools.count()

    def change(sample):
        if sample.kind == WARM:
            setattr(sample, figure, 4000 if next(numbers) < 20 else 8000)

    evidence = Node(profile(10_000)).measure(change)

    assert "stability" in judge(evidence).tiers[0].failed_gates
    assert "the same rise again would exceed the budget of 10 s" in judge(evidence).summary
    assert outcomes.lowest_fault(climb_ladder(evidence)) is None


def sized_by(size_gib):
    """Return a change that gives each turn a size, from the counts of turns, of contexts and of turns on this one."""
    turns = contexts = on_context = 0
    rng = random.Random(0)

    def change(sample):
        nonlocal turns, contexts, on_context
        if sample.kind in (COLD, WARM):
            turns += 1
            contexts += sample.kind == COLD
        on_context = on_context + 1 if sample.kind == WARM else 0
        size = size_gib(turns, max(0, contexts - 1), on_context)
        sample.reading.backend_memory_bytes = (size + rng.uniform(0, 0.005)) * GIB

    return change


def measured_with(size_gib, total_gib):
    return Node(profile(), known_cell(memory_bytes=str(total_gib * GIB))).measure(sized_by(size_gib))


@pytest.mark.parametrize(
    ("size_gib", "total_gib"),
    [
        pytest.param(lambda turns, contexts, on: ramp(8, 23.6, 0, 70)(turns), 24, id="fills the device"),
        pytest.param(lambda turns, contexts, on: ramp(8, 23.6, 0, 70)(turns), 128, id="by turn"),
        pytest.param(lambda turns, contexts, on: ramp(8, 23.6, 0, 4)(contexts), 24, id="by context, fills it"),
        pytest.param(lambda turns, contexts, on: ramp(8, 23.6, 0, 4)(contexts), 128, id="by context"),
        pytest.param(lambda turns, contexts, on: 1 + turns / 128, 64, id="8 MiB a turn"),
        pytest.param(lambda turns, contexts, on: 5 + 0.4 * contexts, 8, id="would fill a small device later"),
    ],
)
def test_a_leak_fails(size_gib, total_gib):
    record = judge(measured_with(size_gib, total_gib))

    assert (claim_of(record), list(record.tiers[0].failed_gates)) == (0, ["stability"])
    assert "memory grew from" in record.summary


@pytest.mark.parametrize(
    ("size_gib", "total_gib"),
    [
        pytest.param(lambda turns, contexts, on: 8 + 0.15 * min(turns, 32), 24, id="checkpoints"),
        pytest.param(lambda turns, contexts, on: 8 + 0.15 * min(on, 32), 24, id="checkpoints of each context"),
        pytest.param(lambda turns, contexts, on: 20 + 0.6 * min(on, 32), 128, id="large checkpoints"),
        pytest.param(lambda turns, contexts, on: 6 + min(2 * contexts, 8), 16, id="a prompt cache on a small host"),
        pytest.param(lambda turns, contexts, on: 0.3 + 0.1 * contexts, 8, id="a prompt cache far from its bound"),
        pytest.param(lambda turns, contexts, on: 6 + min(3 * contexts, 8) + 0.1 * min(on, 32), 32, id="both"),
        pytest.param(lambda turns, contexts, on: 8 + 2 * (turns > 40), 24, id="one allocation"),
        pytest.param(lambda turns, contexts, on: 8 + 16 * (turns == 30), 24, id="one odd reading"),
        pytest.param(lambda turns, contexts, on: 23.2 + 0.1 * (turns > 5), 24, id="allocated up front"),
    ],
)
def test_memory_that_has_a_bound_fails_on_no_prefix_and_is_certified(size_gib, total_gib):
    evidence = measured_with(size_gib, total_gib)

    assert claim_of(judge(evidence)) == 4096, judge(evidence).summary
    assert len(evidence.at(4096, WARM)) <= 130
    for end in range(len(evidence.samples)):
        prefix = Evidence(evidence.cell, evidence.profile, LEVEL_FULL, evidence.samples[:end])
        assert stability.check(Tier.unreached(prefix, 4096)).verdict != FAIL
