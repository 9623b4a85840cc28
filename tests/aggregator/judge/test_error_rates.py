"""How often the ladder is wrong: exactly for the counting rules, and by seeded simulation for the whole of it."""

import itertools

import pytest

from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert.v1.sample_pb2 import PROBE_KIND_TWO_STEP
from ctxcert_aggregator.judge.maths.counting import CONFIRM_WARM, CONFIRM_WARM_AGAIN, SMALL_TURNS, Rule, chance_to_pass
from ctxcert_aggregator.judge.maths.tolerance import tolerance_factor
from tests.support.simulator import Model, agentic, missing, share


def test_the_counting_rules_have_the_stated_error_rates():
    assert chance_to_pass(CONFIRM_WARM, 0.05, 5) == pytest.approx(0.04, abs=0.0005)
    assert chance_to_pass(CONFIRM_WARM, 0.005, 5) == pytest.approx(0.985, abs=0.001)
    assert chance_to_pass(Rule(clean=59, per_miss=1, most=59), 0.005, 0) == pytest.approx(0.995**59)
    assert chance_to_pass(CONFIRM_WARM_AGAIN, 0.05, 5) < 0.01
    assert chance_to_pass(SMALL_TURNS, 0.05, 5) < 0.015
    assert chance_to_pass(SMALL_TURNS, 0.005, 5) > 0.98


def test_confidence_is_never_overstated():
    assert CONFIRM_WARM.confidence(0) == 0.964 < 1 - 0.95**65


@pytest.mark.parametrize(("count", "published"), [(5, 6.578), (10, 3.738), (20, 2.808)])
def test_tolerance_factors_match_the_published_ones(monkeypatch, count, published):
    """The tables give one-sided factors for 95% of the population at 99% confidence."""
    monkeypatch.setattr("ctxcert_aggregator.judge.maths.tolerance.CONFIDENCE", 0.99)

    assert tolerance_factor.__wrapped__(count, count - 1) == pytest.approx(published, rel=0.002)


# Each bound is the stated rate plus or minus about two standard errors of that many ladders.
@pytest.mark.long
def test_a_cell_that_misses_5_percent_of_turns_rarely_passes():
    assert share(100, missing(0.05), agentic(1, quality=False)) < 0.06


@pytest.mark.long
def test_a_cell_that_misses_half_a_percent_nearly_always_passes():
    assert share(60, missing(0.005), agentic(1, quality=False)) > 0.9


@pytest.mark.long
def test_stepping_down_a_ladder_of_such_tiers_adds_little_luck():
    assert share(100, missing(0.05), agentic(4, quality=False)) < 0.11


@pytest.mark.long
def test_a_model_that_scores_nine_in_ten_is_hardly_ever_stopped_on_a_whole_ladder():
    assert share(60, Model(right=lambda tier, probe: 0.9), agentic(6), 131072, level=LEVEL_QUICK) >= 0.96


def test_a_kind_that_is_under_its_limit_by_chance_gets_more_probes_at_level_quick():
    """Two-step probes begin with 38 of 48 right against a limit of 0.85, and are all right from then on."""
    asked = itertools.count()

    def right(tier, probe):
        if tier is None or probe.kind != PROBE_KIND_TWO_STEP:
            return 1
        number = next(asked)
        return number >= 48 or number % 5 != 0

    assert share(1, Model(right=right), agentic(1), level=LEVEL_QUICK) == 1


@pytest.mark.long
def test_a_model_that_falls_to_two_in_three_at_depth_hardly_ever_passes():
    model = Model(right=lambda tier, probe: 0.65 if tier else 0.95)

    assert share(100, model, agentic(1), level=LEVEL_QUICK) < 0.04
