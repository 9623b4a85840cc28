"""Confirmation in rounds: the margin, stalls, the trend, the least time under load, and forecasts."""

import itertools
from dataclasses import replace

import pytest

from benchmarks.error_rates import ROWS
from benchmarks.noisy import Noise, NoisyCell, quiet_times
from benchmarks.placing import TOP, TUNED_ON, Row, profile_for
from ctxcert.text.units import format_ms
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.record_pb2 import VERDICT_INCONCLUSIVE, VERDICT_NOT_RUN
from ctxcert.v1.run_pb2 import STAGE_CONFIRM
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.turn_kinds import COLD, HISTORY, LOAD, PROBE, SMALL, WARM
from ctxcert_aggregator.rules.outcomes import deserves_retry, lowest_failure
from tests.support.simulator import judge, known_cell

BELOW = TOP // 2


def host(seed=0, tiers=(BELOW, TOP), least_load_s=600, **row):
    row = Row(name="", **row)
    profile = profile_for(TUNED_ON, row)
    profile.tiers[:] = tiers
    profile.least_load_s = least_load_s
    return NoisyCell(TUNED_ON, profile, replace(row.noise, usual_recall=1), seed)


def certify(**options):
    return judge(host(**options).climb()[0])


def test_each_round_has_a_new_document_and_each_series_its_own():
    cell = host(tiers=[TOP])
    evidence, _ = cell.climb(Evidence(known_cell(), cell.profile, LEVEL_FULL, [], first_document=700))

    rounds = [past.run for past in evidence.runs if past.run.stage == STAGE_CONFIRM and not past.run.short_context]
    assert [[step.kind for step in run.steps] for run in rounds[:4]] == [[LOAD, COLD, WARM, PROBE, HISTORY]] * 4
    assert [{step.document for step in run.steps} for run in rounds[:4]] == [{701}, {702}, {703}, {704}]
    assert {sample.probe.document for sample in evidence.at(TOP, PROBE)} == set(range(700, 705))


@pytest.mark.parametrize("figure", ["cold", "warm", "decode"])
def test_a_figure_just_inside_its_budget_is_too_close_to_call_and_gets_the_tier_below(figure):
    record = certify(noise=Noise(jitter=0.001), **{figure: 0.97})

    assert (record.certified_context, record.tiers[1].verdict) == (BELOW, VERDICT_INCONCLUSIVE)
    assert record.obstacle.startswith("32k is too close to the budget to be certified (gate ")
    assert "was typically" in record.obstacle
    assert not record.tiers[1].failed_gates


def test_the_typical_time_of_a_tier_that_is_too_close_is_its_printed_p50():
    record = certify(noise=Noise(jitter=0.05), cold=0.9, tiers=[TOP], seed=1)

    assert f"was typically {format_ms(record.tiers[0].cold.first_output_ms.p50)} " in record.obstacle


def test_a_tier_that_is_too_close_gives_the_budget_that_would_do():
    cell = host(noise=Noise(jitter=0.001), cold=0.97, tiers=[TOP])
    evidence, _ = cell.climb()
    record = judge(evidence)
    cell.profile.cold.first_output_ms = record.tiers[0].cold.first_output_ms.p95_bound * 1.01

    assert not deserves_retry(record)  # trying until it passes would undo the margin
    assert judge(cell.climb(evidence)[0]).certified_context == TOP


def test_more_rounds_settle_a_margin_that_five_cannot():
    cold = certify(noise=Noise(jitter=0.001), cold=0.92).tiers[1].cold

    assert (cold.confirmed, cold.turn_ms.count, cold.first_output_ms.deviation) == (True, 8, 0.02)


@pytest.mark.parametrize("seed", range(3))
def test_a_very_noisy_cell_far_inside_its_budgets_is_certified(seed):
    record = certify(seed=seed, noise=Noise(jitter=0.3), cold=0.1, warm=0.1, decode=0.1, tiers=[TOP])

    assert record.certified_context == TOP


def test_small_turns_that_stall_refuse_a_tier_whose_own_cold_turns_were_lucky():
    record = certify(noise=Noise(stalls=lambda kind, tier: 0.1 * (kind == SMALL)), tiers=[TOP])

    assert (record.certified_context, record.tiers[0].cold.misses) == (0, 0)
    assert "small, uncached turns stalled for up to 24" in record.obstacle


def test_stalls_that_the_budget_has_room_for_refuse_nothing():
    cell = host(noise=Noise(stalls=lambda kind, tier: 0.1 * (kind == SMALL)), tiers=[TOP])
    cell.profile.cold.first_output_ms += 60_000
    cell.profile.cold.turn_ms += 60_000

    assert judge(cell.climb()[0]).certified_context == TOP


def test_probes_that_stall_refuse_a_tier_whose_timed_turns_were_lucky():
    record = certify(noise=Noise(stalls=lambda kind, tier: 0.1 * (kind == PROBE and tier == TOP)))

    assert (record.certified_context, list(record.tiers[1].failed_gates)) == (BELOW, ["stalls"])


def test_a_rise_that_would_cross_a_budget_is_named_and_one_that_ends_is_not_held_against_the_cell():
    rising = certify(noise=Noise(jitter=0.01, heat=lambda minutes: 1 + minutes / 150), cold=0.78, tiers=[TOP])
    ended = certify(noise=Noise(jitter=0.01, heat=lambda minutes: 1 + min(minutes, 6) / 150), cold=0.78, tiers=[TOP])

    assert (rising.certified_context, rising.tiers[0].cold.misses) == (0, 0)
    assert "kept slowing under load" in rising.obstacle
    assert ended.certified_context == TOP


@pytest.mark.parametrize("at_minutes", [7, pytest.param(9, marks=pytest.mark.long)])
def test_a_step_far_inside_the_budgets_is_not_carried_on_like_heat(at_minutes):
    """Other work begins on the host. That is like warm turns that go from 1.33 to 2.13 s under a budget of 7 s."""
    cell = host(noise=Noise(jitter=0.05, heat=lambda minutes: 1.6 if minutes > at_minutes else 1), tiers=[4096])
    for kind, budget in ((COLD, cell.profile.cold), (WARM, cell.profile.warm)):
        quiet = quiet_times(TUNED_ON, cell.profile, kind, 4096)
        budget.first_output_ms = 5.2 * quiet.first_output_ms
        budget.turn_ms = 5.2 * quiet.turn_ms
        cell.profile.decode_ms_per_token = 5.2 * quiet.decode_ms_per_token

    assert judge(cell.climb()[0]).certified_context == 4096


def test_a_step_that_leaves_too_little_room_is_not_said_to_go_on():
    record = certify(noise=Noise(jitter=0.01, heat=lambda minutes: 1.2 if minutes > 8 else 1), warm=0.75, tiers=[TOP])

    assert "the latest turns were slower than the earlier ones" in record.obstacle


@pytest.mark.long
@pytest.mark.parametrize(
    "heat",
    [lambda minutes: 1 + max(0, minutes - 6) / 40, lambda minutes: 1 + 0.3 * (1 - 0.95**minutes)],
    ids=["begins late", "bends"],
)
def test_heat_that_follows_no_straight_line_is_still_carried_on(heat):
    record = certify(noise=Noise(jitter=0.003, heat=heat), cold=0.7, tiers=[TOP])

    assert (record.certified_context, record.tiers[0].cold.misses) == (0, 0)
    assert "kept slowing under load" in record.obstacle


@pytest.mark.parametrize("least_load_s", [600, 1500])
def test_a_tier_is_kept_under_load_for_the_least_time_and_little_more(least_load_s):
    record = certify(least_load_s=least_load_s, tiers=[4096])

    assert (record.certified_context, record.least_load_s) == (4096, least_load_s)
    assert least_load_s <= record.tiers[0].load_s < 1.1 * least_load_s


def test_load_with_a_long_pause_in_it_is_not_enough():
    cell = host(tiers=[4096])
    evidence, _ = cell.climb()
    for sample in evidence.samples[-60:]:
        sample.started_at.seconds += 3600
    cell.now_ms += 3_600_000

    assert judge(evidence).certified_context == 0
    assert judge(cell.climb(evidence)[0]).certified_context == 4096


def test_load_that_always_comes_in_pieces_is_no_dead_end():
    evidence, _ = host(tiers=[4096]).climb()
    for index, sample in enumerate(evidence.samples):
        sample.started_at.seconds += 100 * index

    def certified(least_load_s):
        evidence.profile.least_load_s = least_load_s
        return judge(evidence).certified_context

    assert (certified(190), certified(250)) == (4096, 0)


def test_a_tier_that_is_sure_to_be_late_is_not_tried_and_is_said_to_be_forecast():
    evidence, ladder = host(tiers=[BELOW, TOP, 2 * TOP], cold=0.7).climb()
    record = judge(evidence)

    assert (record.certified_context, record.tiers[2].cold.verdict) == (TOP, VERDICT_NOT_RUN)
    assert not evidence.at(2 * TOP, COLD)
    assert record.obstacle.startswith(
        "64k was not tried: smaller tiers show that it would be too slow (gate first_output). Cold first output is "
    )
    assert lowest_failure(ladder) is None  # a forecast ends no certificate


def test_a_stall_that_stayed_in_budget_forecasts_nothing():
    cell = host(tiers=[8192, BELOW, TOP], cold=0.3)
    below = replace(cell.climb()[0], level=LEVEL_QUICK)
    samples = list(itertools.takewhile(lambda sample: sample.tier_tokens < TOP, below.samples))
    [cold] = [sample for sample in samples if (sample.kind, sample.tier_tokens) == (COLD, BELOW)]
    cold.first_output_ms = 0.9 * cell.profile.cold.first_output_ms

    ladder = climb_ladder(replace(below, samples=samples, runs=[]))

    assert (ladder.tier, ladder.needs[0].step.kind) == (TOP, COLD)


@pytest.mark.long
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_row_of_the_benchmark_comes_to_an_end(row):
    evidence, ladder = NoisyCell(TUNED_ON, profile_for(TUNED_ON, row), row.noise, seed=0).climb()

    assert not ladder.needs
    assert len(evidence.runs) < 120
