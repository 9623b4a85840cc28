"""What spot checks say about a tier, by the gate and by the look that the aggregator takes after each check."""

import random
from dataclasses import replace
from datetime import timedelta

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.bundle_pb2 import Basis
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.judge.samples.spots import KEPT
from ctxcert_aggregator.rules import spot_checks as rules
from tests.support.simulator import NOW, Model, agentic, judge, measure
from tests.support.spot_checks import a_day_with, small_turn, spread

SOUND_DAY = [small_turn()] * 144


@pytest.fixture(scope="module")
def evidence():
    """Two screened tiers under a decode budget of 100 ms. A token takes 20 ms at 4k, and 80 ms at 8k."""
    profile = agentic(2, quality=False)
    profile.decode_ms_per_token = 100
    measured = measure(Model(), profile, level=LEVEL_QUICK)
    for sample in measured.at(8192):
        sample.decode_ms_per_token = 80
    return replace(measured, samples=[*measured.samples, *[small_turn()] * 96])


def judged(evidence, checks):
    """Return the record with these checks, after making sure that they contradict the earlier one if it is lower."""
    checks = spread(checks)
    record = judge(replace(evidence, spots=checks))
    assert bool(rules.contradiction(judge(evidence), checks)) == (record.provisional_context < 8192)
    return record


def without_small_turns(evidence):
    return replace(evidence, samples=[sample for sample in evidence.samples if sample.kind != pb.TURN_KIND_SMALL])


@pytest.mark.parametrize(("slow_checks", "claim"), [(0, 8192), (5, 8192), (6, 4096), (14, 4096)])
def test_six_slow_checks_in_a_day_fail_the_tier_that_has_no_room_for_them(evidence, slow_checks, claim):
    record = judged(evidence, a_day_with(slow_checks, small_turn(4)))

    assert (record.provisional_context, record.spot_checks.count) == (claim, 144)


def test_the_sentence_gives_the_figure_and_what_to_look_for(evidence):
    assert judged(evidence, a_day_with(6, small_turn(4))).obstacle == (
        "8k failed: the server was too slow at some times of the day (gate spot_checks). "
        "At 6 of 144 spot checks in a row a cold turn would have been late, and at most 5 may "
        "be. At the last, 2026-12-25 10:00 UTC, its time per token would have been 320 ms, against 100 ms. Look for "
        "other work on the host, throttling or a power limit at that time."
    )


@pytest.mark.parametrize(
    "stalled",
    [
        small_turn(lost_ms=20_000),
        small_turn(first_output_ms=20_000),
        pb.Sample(ending=pb.ENDING_CANCELLED, turn_ms=20_000),
    ],
    ids=["in the backend", "in front of it", "without an answer"],
)
def test_lost_time_stops_only_the_climb_whose_budget_it_passes(evidence, stalled):
    record = judged(evidence, a_day_with(6, stalled))

    assert (record.cold_context, record.warm_context) == (8192, 0)


@pytest.mark.parametrize("odd", [small_turn(1.45), small_turn(lost_ms=2000)], ids=["a short slowdown", "waking"])
def test_what_a_turn_has_room_for_or_one_check_cannot_show_fails_nothing(evidence, odd):
    assert judged(evidence, a_day_with(14, odd)).provisional_context == 8192


def test_a_sound_noisy_cell_passes(evidence):
    rng = random.Random(1)
    checks = [small_turn(rng.lognormvariate(0, 0.08), 20_000 * (rng.random() < 0.005)) for _ in range(KEPT)]

    assert judged(evidence, checks).provisional_context == 8192


def test_slow_checks_of_different_days_are_not_added_up(evidence):
    day = a_day_with(5, small_turn(4))

    assert judged(evidence, day + day).provisional_context == 8192


def test_a_finding_outlasts_a_sound_day(evidence):
    assert judged(evidence, a_day_with(6, small_turn(4)) + SOUND_DAY).provisional_context == 4096


@pytest.mark.parametrize(("drift", "checks", "claim"), [(1.3, 27, 4096), (1.3, 26, 8192), (1.2, 144, 8192)])
def test_drift_fails_a_tier_once_it_has_lasted_and_would_pass_a_budget(evidence, drift, checks, claim):
    record = judged(evidence, SOUND_DAY + [small_turn(drift)] * checks)

    assert record.provisional_context == claim
    assert ("30% slower" in record.obstacle and "from 80 ms to 104 ms" in record.obstacle) == (claim == 4096)


def test_bursts_show_even_if_the_ladders_small_turns_fell_in_one(evidence):
    in_a_burst = replace(evidence, samples=[*without_small_turns(evidence).samples, *[small_turn(4)] * 96])

    assert judged(in_a_burst, a_day_with(14, small_turn(4))).provisional_context == 4096


def test_a_quick_pass_has_no_small_turns_and_still_sees_the_bursts(evidence):
    assert judged(without_small_turns(evidence), a_day_with(6, small_turn(4))).provisional_context == 4096


def test_a_slowdown_that_the_tiers_own_turns_show_is_not_counted_twice(evidence):
    were_quicker = [small_turn(0.25)] * 138 + [small_turn()] * 6

    assert judged(evidence, were_quicker).provisional_context == 8192
    assert judged(without_small_turns(evidence), were_quicker).provisional_context == 8192


@pytest.mark.parametrize(("then_ms", "drift", "claim"), [(80, 1.3, 4096), (80 / 1.3, 1.3, 8192), (80 / 1.3, 1.7, 4096)])
def test_a_renewal_counts_only_the_drift_that_its_own_turns_do_not_show(evidence, then_ms, drift, claim):
    confirmed = judge(evidence)
    confirmed.certified_context = 8192
    confirmed.tiers[1].warm.decode_ms_per_token.p50 = then_ms
    renewal = replace(without_small_turns(evidence), basis=Basis(record=confirmed))

    assert judged(renewal, [small_turn(drift)] * 144).provisional_context == claim


@pytest.mark.parametrize(("slow_checks", "recovered"), [(2, True), (3, False)])
def test_a_tier_is_tried_again_only_when_the_checks_are_well_clear(evidence, slow_checks, recovered):
    held_back = judged(evidence, a_day_with(6, small_turn(4)))
    later = spread(a_day_with(slow_checks, small_turn(4)))

    assert rules.has_recovered(held_back, later) == recovered
    assert not rules.has_recovered(held_back, spread(SOUND_DAY[:35]))
    assert not rules.has_recovered(judge(evidence), later)


def test_only_the_newest_checks_of_the_last_week_count():
    checks = spread(SOUND_DAY * 3)

    assert rules.still_recent(checks, NOW + timedelta(days=3)) == checks[144:]
    assert rules.still_recent(checks, NOW + timedelta(days=9, minutes=1)) == checks[288:]


def test_the_pauses_vary_around_the_rate():
    assert [rules.pause_s(144, chance) for chance in (0, 0.5, 1)] == [300, 600, 900]
