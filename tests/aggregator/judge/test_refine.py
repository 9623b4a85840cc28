"""The steps between the last tier that passed and the first that failed."""

from dataclasses import replace

import pytest

from benchmarks.curves import MACHINES
from benchmarks.noisy import Noise, NoisyCell
from benchmarks.placing import Row, profile_for
from ctxcert.v1.bundle_pb2 import Basis
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.run_pb2 import STAGE_CONFIRM
from ctxcert_aggregator.judge.climb.steps import steps_between
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.turn_kinds import COLD, WARM
from ctxcert_aggregator.rules import spot_checks
from tests.support.simulator import Model, agentic, certify, judge, known_cell, measure

K = 1024


def refining(tiers=3):
    profile = agentic(tiers)
    profile.refine = True
    return profile


def tiers_of(record):
    return [tier.tokens // K for tier in record.tiers]


@pytest.mark.parametrize(
    ("low", "high", "steps"),
    [(16 * K, 32 * K, [20 * K, 24 * K, 28 * K]), (K, 2 * K, [1280, 1536, 1792]), (512, K, [768]), (1000, 1100, [])],
)
def test_a_gap_is_cut_into_round_quarters(low, high, steps):
    assert steps_between(low, high) == steps


@pytest.mark.long
def test_the_highest_step_inside_the_window_is_certified_after_the_tier_below():
    evidence = measure(Model(), refining(), cell=known_cell(window_tokens="13k"))
    record = judge(evidence)

    assert (record.certified_context, tiers_of(record)) == (12 * K, [4, 8, 10, 12, 14, 16])
    assert "14k failed: the server's context window is too small (gate clamp)" in record.summary
    assert record.profile == refining()
    confirmed = [past.run.tier_tokens for past in evidence.runs if past.run.stage == STAGE_CONFIRM]
    assert confirmed.index(8 * K) < confirmed.index(12 * K)


def test_a_quick_run_only_screens_the_steps():
    record = certify(Model(late=lambda tier, kind: tier > 10 * K), refining(4), level=LEVEL_QUICK)

    assert (record.certified_context, record.provisional_context) == (0, 10 * K)


@pytest.mark.parametrize("late", [lambda tier, kind: 0, lambda tier, kind: 1])
def test_without_a_gap_there_are_no_steps(late):
    assert tiers_of(certify(Model(late=late), refining(), level=LEVEL_QUICK)) == [4, 8, 16]


def test_a_tier_that_failed_by_stalls_gets_no_steps():
    record = certify(Model(late=lambda tier, kind: 0.2 * (tier > 8 * K and kind == WARM)), refining())

    assert (record.certified_context, tiers_of(record)) == (8 * K, [4, 8, 16])


def test_a_step_that_stalls_gives_the_steps_below_it_no_chance():
    model = Model(late=lambda tier, kind: 0.2 * (tier == 12 * K and kind == WARM))

    assert certify(model, refining(), cell=known_cell(window_tokens="13k")).certified_context == 8 * K


@pytest.mark.long
def test_a_sound_noisy_cell_gets_a_step_that_is_spot_checked_and_renewed_in_one_round():
    machine = MACHINES[3]
    profile = profile_for(machine, Row(name="", cold=1.3))
    profile.refine = True
    profile.least_load_s = 0
    cell = NoisyCell(machine, profile, Noise(jitter=0.02), seed=1)
    evidence, _ = cell.climb()
    confirmed = judge(evidence)

    start = Evidence(known_cell(), profile, LEVEL_FULL, [], basis=Basis(record=confirmed))
    one_round, _ = cell.climb(start)
    renewed = judge(one_round)

    assert confirmed.certified_context == renewed.certified_context == renewed.fits_context == 24 * K
    assert [sample.tier_tokens for sample in one_round.samples if sample.kind == COLD] == [24 * K]
    assert tiers_of(renewed) == tiers_of(confirmed)
    assert spot_checks.run_for(confirmed, evidence)
    slow = replace(Noise(), slower=3)
    checks = list(NoisyCell(machine, profile, slow, seed=2).carry_out(spot_checks.run_for(confirmed, evidence))) * 20
    assert "contradict 24k" in spot_checks.contradiction(confirmed, checks)
