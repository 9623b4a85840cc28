"""How often the ladder is wrong: exactly for the counting rules, and by seeded simulation for the whole of it."""

import pytest

from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.judge.counting import CONFIRM_COLD, CONFIRM_WARM, CONFIRM_WARM_AGAIN, Rule
from tests.support.simulator import Model, agentic, missing, share


def test_the_confirming_rule_has_the_stated_error_rates():
    assert CONFIRM_WARM.chance_to_pass(0.05) == pytest.approx(0.047, abs=0.0005)
    assert CONFIRM_WARM.chance_to_pass(0.005) == pytest.approx(0.96, abs=0.005)
    assert Rule((59,)).chance_to_pass(0.005) == pytest.approx(0.995**59)
    assert CONFIRM_WARM_AGAIN.chance_to_pass(0.05) < 0.01


def test_confidence_is_never_overstated():
    assert (CONFIRM_WARM.confidence(0), CONFIRM_WARM.confidence(2), CONFIRM_COLD.confidence(0)) == (0.964, 0.952, 0.226)


# Each bound is the stated rate plus or minus about two standard errors of that many ladders.
def test_a_cell_that_misses_5_percent_of_turns_rarely_passes():
    assert 0.02 < share(400, missing(0.05), agentic(1, quality=False)) < 0.068


def test_a_cell_that_misses_half_a_percent_nearly_always_passes():
    assert share(160, missing(0.005), agentic(1, quality=False)) > 0.925


@pytest.mark.long
def test_stepping_down_a_ladder_of_such_tiers_adds_little_luck():
    assert share(100, missing(0.05), agentic(4, quality=False)) < 0.11


@pytest.mark.long
def test_a_model_that_scores_nine_in_ten_is_hardly_ever_stopped_on_a_whole_ladder():
    assert share(60, Model(right=lambda tier, probe: 0.9), agentic(6), 131072, level=LEVEL_QUICK) >= 0.96


def test_a_model_that_falls_to_two_in_three_at_depth_hardly_ever_passes():
    model = Model(right=lambda tier, probe: 0.65 if tier else 0.95)

    assert share(200, model, agentic(1), level=LEVEL_QUICK) < 0.02
