"""What a comparison calls better, worse or noise, and how often its gate is wrong."""

import itertools
from pathlib import Path

import pytest
from google.protobuf.json_format import Parse

from benchmarks.regressions import GOAL, SLOWER, UNCHANGED, USUAL, failing_shares
from ctxcert.facts import declare
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.report import regressions
from ctxcert_aggregator.report.marks import BETTER, UNCLEAR, WITHIN_NOISE, WORSE
from ctxcert_aggregator.report.pair import Pair
from tests.support import simulator
from tests.support.simulated_records import finding, record
from tests.support.unsteady import Node

GIB = 2**30
TEN_RUNS = Path(__file__).parents[2] / "recordings" / "ten-runs.jsonl"


def pair(a, b):
    return Pair(finding(a), finding(b))


def marks(a, b):
    return {str(key): change.mark for key, change in pair(a, b).changes.items()}


def scale(times, factor):
    times.p50 *= factor
    times.p90 *= factor
    times.p95 *= factor


@pytest.mark.long
@pytest.mark.parametrize(("level", "pairs"), [(LEVEL_QUICK, 60), (LEVEL_FULL, 20)])
def test_the_gate_is_right_in_19_of_20_simulated_pairs(level, pairs):
    unchanged, slower = failing_shares(USUAL, [UNCHANGED, SLOWER], level, range(2_000_000, 2_000_000 + pairs))

    assert unchanged <= GOAL
    assert slower >= 1 - GOAL


def test_a_rise_that_many_turns_show_is_noise_in_one_turn():
    found = marks(record(), record(slowness=1.2))

    assert found["warm time per token at 16k"] == WORSE
    assert found["cold time per token at 4k"] == WITHIN_NOISE
    assert found["time per token over all tiers"] == WORSE
    assert marks(record(slowness=1.2), record())["time per token over all tiers"] == BETTER


def test_more_records_widen_the_noise():
    def noise(among):
        changes = Pair(finding(), finding(), among=among).changes
        return [change.noise for key, change in changes.items() if key.group == "overall"]

    assert all(alone < of_many for alone, of_many in zip(noise(1), noise(7), strict=True))


def test_one_slow_turn_counts_only_if_no_larger_tier_speaks_against_it():
    stalled, slow_at_depth = record(level=LEVEL_QUICK), record(level=LEVEL_QUICK)
    scale(stalled.tiers[0].cold.first_output_ms, 3)
    for tier in slow_at_depth.tiers[2:]:
        scale(tier.cold.first_output_ms, 3)

    assert marks(record(level=LEVEL_QUICK), stalled)["cold first output at 4k"] == UNCLEAR
    assert "perhaps only noise: cold first output at 4k" in regressions.sentence(
        pair(record(level=LEVEL_QUICK), stalled), 0.1
    )
    assert marks(record(level=LEVEL_QUICK), slow_at_depth)["cold first output at 16k"] == WORSE


def test_one_step_of_contenoxs_poll_is_noise():
    a, b = record(), record()
    for made, first_output_ms in ((a, 405), (b, 605)):
        times = made.tiers[2].warm.first_output_ms
        times.p50 = times.p90 = times.p95 = first_output_ms

    assert marks(a, b)["warm first output at 16k"] == WITHIN_NOISE


def test_a_lower_bound_can_show_that_a_time_is_worse_but_never_that_it_is_better():
    late = record()
    times = late.tiers[2].warm.turn_ms
    times.lower_bounds = times.count
    scale(times, 0.5)
    assert marks(record(), late)["warm turn time at 16k"] == UNCLEAR

    scale(times, 4)
    assert marks(record(), late)["warm turn time at 16k"] == WORSE


def test_noise_does_not_excuse_a_large_overall_rise():
    a, b = record(level=LEVEL_QUICK), record(level=LEVEL_QUICK)
    del b.tiers[1:]
    for turns in (b.tiers[0].cold, b.tiers[0].warm, b.tiers[0].history):
        scale(turns.decode_ms_per_token, 1.25)
    for made in (a, b):
        for tier in made.tiers:
            tier.warm.decode_ms_per_token.p90 *= 2
            tier.history.decode_ms_per_token.p90 *= 2

    assert "too unsteady to confirm it" in regressions.sentence(pair(a, b), 0.1)
    assert not regressions.passes(pair(a, b), 0.1)


@pytest.mark.parametrize(("hits", "mark"), [(111, WITHIN_NOISE), (85, WORSE)])
def test_a_score_is_worse_only_beyond_chance(hits, mark):
    b = record()
    b.tiers[2].quality.total.hits = hits

    assert marks(record(), b)["probes at 16k"] == mark
    assert regressions.passes(pair(record(), b), 5) == (mark != WORSE)


def test_a_model_that_loses_a_kind_of_probe_is_worse_though_its_tiers_score_as_well():
    b = record()
    b.short_context_quality.by_kind["two_step"].hits = 10
    for tier in b.tiers[:5]:
        del tier.quality.by_kind["two_step"]
        tier.quality.total.CopyFrom(tier.quality.by_kind["lookup"])

    found = marks(record(), b)

    assert found["two_step probes at short context"] == WORSE
    assert (found["probes at 16k"], found["lookup probes over all tiers"]) == (UNCLEAR, WITHIN_NOISE)


def test_the_scores_of_ten_real_runs_differ_only_by_noise_and_their_two_speeds_do_not():
    runs = [Parse(line, Record(), ignore_unknown_fields=True) for line in TEN_RUNS.read_text().splitlines()]
    changes = [pair(a, b).changes for a, b in itertools.combinations(runs, 2)]

    assert {each.mark for found in changes for key, each in found.items() if key.group == "quality"} == {WITHIN_NOISE}
    assert not any(regressions.passes(pair(runs[0], slow), 0.1) for slow in runs[2:])


@pytest.mark.parametrize(
    ("device_kind", "held_gib", "mark"), [("gpu", 8.1, WITHIN_NOISE), ("gpu", 10, WORSE), ("cpu", 10, UNCLEAR)]
)
def test_the_memory_that_the_backend_held_is_compared(device_kind, held_gib, mark):
    def measured(gib):
        node = Node(simulator.agentic(1))
        evidence = node.measure(
            lambda sample: setattr(sample.reading, "backend_memory_bytes", gib * GIB), [LEVEL_QUICK]
        )
        made = simulator.judge(evidence)
        made.cell.facts["device_kind"].CopyFrom(declare("device_kind", device_kind))
        return made

    assert marks(measured(8), measured(held_gib))["memory held at 4k"] == mark


def one_tier_less(gate, code=""):
    """Return a record in which 16k failed a gate, or was left open by it with a code."""
    made = record()
    made.certified_context = 8192
    made.tiers[2].gates.add(gate=gate, code=code)
    if not code:
        made.tiers[2].failed_gates.append(gate)
    return made


def test_a_lost_tier_is_noise_only_if_it_was_too_close_to_call():
    close = pair(record(), one_tier_less("turn", "too_close"))

    assert regressions.sentence(close, 0.1).endswith("The context that it lost was too close to the budget.")
    assert marks(record(), one_tier_less("turn"))["context reached"] == WORSE


@pytest.mark.parametrize(("gate", "opening"), [("clamp", "Regression"), ("turn", "Cannot tell")])
def test_under_another_judge_a_lost_tier_is_a_regression_only_if_no_budget_decided_it(gate, opening):
    b = one_tier_less(gate)
    b.provenance.judge_version += 1

    assert regressions.sentence(pair(record(), b), 0.1).startswith(opening)


def test_a_renewal_has_not_lost_the_warm_context_that_it_does_not_claim():
    renewal = record()
    renewal.warm_context = renewal.certified_context
    assert marks(record(), renewal)["warm context"] == WORSE

    renewal.borrowed.add(what="confirmation")
    assert regressions.passes(pair(record(), renewal), 0.1)


def test_a_lost_tier_does_not_pass_for_being_left_out_of_the_ladder():
    before = simulator.certify(simulator.Model(), simulator.agentic(2))
    after = simulator.certify(simulator.Model(), simulator.agentic(1))

    assert any("reached less than A" in doubt for doubt in pair(before, after).doubts(0.1))


def test_a_refined_context_is_not_held_against_an_unrefined_one():
    refined = record()
    refined.profile.refine = True

    assert pair(refined, record()).caveats == ["they have different ladders"]
