import copy
import itertools
import random
from dataclasses import replace
from datetime import UTC, timedelta

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.hardware_pb2 import CacheLayers, DeviceReading, DeviceState, ModelShape
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.record_pb2 import VERDICT_FAIL, VERDICT_INCONCLUSIVE, VERDICT_NOT_RUN, VERDICT_PASS
from ctxcert_aggregator.judge.climb.forecast import remaining_s
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.climb.plan import next_run
from ctxcert_aggregator.judge.evidence import Evidence, PastRun
from tests.support.simulator import NOW, Model, agentic, carry_out, certify, judge, known_cell, measure

COLD, WARM, HISTORY = pb.TURN_KIND_COLD, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY
LLAMA_8B = ModelShape(
    weights_bytes=4.9e9,
    unread_bytes=0.3e9,
    cache_layers=[CacheLayers(count=32, key_elements=1024, value_elements=1024)],
    known_architecture=True,
)


def late_turns(at_tier, of_kind, positions):
    counter = itertools.count(1)
    return Model(late=lambda tier, kind: (tier, kind) == (at_tier, of_kind) and next(counter) in positions)


def gpu_cell(memory_gib=24, bandwidth="1000", **declared):
    facts = {"memory_bytes": str(memory_gib * 2**30), "memory_bandwidth_gb_s": bandwidth, "kv_precision": "f16"}
    cell = known_cell(**{"device_kind": "gpu", "speculative": "off", "offload": "full"} | facts | declared)
    cell.shape.CopyFrom(LLAMA_8B)
    return cell


def changed(evidence, kind, change):
    samples = copy.deepcopy(evidence.samples)
    for index, sample in enumerate(sample for sample in samples if sample.kind == kind):
        change(index, sample)
    return replace(evidence, samples=samples)


@pytest.mark.parametrize(("late", "turns"), [((), 65), ((10,), 135), ((2, 100), 205), ((2, 100, 150), 275)])
def test_each_miss_asks_for_more_warm_turns(late, turns):
    record = certify(late_turns(4096, WARM, late), agentic(1))

    assert (record.certified_context, record.tiers[0].warm.turn_ms.count) == (4096, turns)


def test_three_early_misses_fail_and_the_tier_below_must_show_more():
    record = certify(late_turns(8192, WARM, (10, 20, 30)), agentic(2))

    assert [tier.verdict for tier in record.tiers] == [VERDICT_PASS, VERDICT_FAIL]
    assert (record.certified_context, record.cold_context, record.tiers[0].warm.hits) == (4096, 8192, 100)


def test_a_tier_that_fails_its_screen_costs_the_tier_below_nothing():
    assert certify(late_turns(8192, WARM, (1, 2, 3)), agentic(2)).tiers[0].warm.hits == 65


@pytest.mark.parametrize("position", [1, 2, 5])
def test_no_late_cold_turn_is_forgiven_at_the_certified_tier(position):
    record = certify(late_turns(8192, COLD, (position,)), agentic(2))

    assert (record.certified_context, record.tiers[1].cold.verdict) == (4096, VERDICT_FAIL)


@pytest.mark.parametrize(("late", "certified"), [((1,), 8192), ((1, 15), 0)])
def test_one_late_cold_turn_below_the_top_is_made_up_for_by_nineteen(late, certified):
    record = certify(late_turns(4096, COLD, late), agentic(2))

    assert (record.certified_context, record.tiers[0].cold.turn_ms.count) == (certified, 20 if certified else 15)


@pytest.mark.parametrize(("late", "certified", "hits"), [((1,), 4096, 48), ((13,), 4096, 48), ((1, 30), 0, 28)])
def test_one_late_history_turn_takes_twelve_conversations_and_the_second_fails(late, certified, hits):
    record = certify(late_turns(4096, HISTORY, late), agentic(1))

    assert (record.certified_context, record.tiers[0].history.hits) == (certified, hits)


@pytest.mark.parametrize("kind", [WARM, HISTORY])
def test_every_kind_is_confirmed_at_the_certified_tier_though_warm_turns_went_higher(kind):
    """The turns that screen 8k are in budget. One in five after them is late, at that tier alone."""
    at_8k = late_turns(8192, kind, range(5, 500, 5))
    model = Model(late=lambda tier, of_kind: at_8k.late(tier, of_kind) or (of_kind == COLD and tier > 8192))

    record = certify(model, agentic(3))

    assert (record.certified_context, record.warm_context, record.cold_context) == (4096, 4096, 8192)
    assert record.tiers[0].warm.confirmed
    assert record.tiers[0].cold.confirmed


def test_cold_and_warm_climb_apart_and_the_smaller_is_certified():
    record = certify(Model(late=lambda tier, kind: tier > (8192 if kind == COLD else 32768)), agentic())

    assert (record.cold_context, record.warm_context, record.certified_context) == (8192, 32768, 8192)
    assert record.tiers[-1].verdict == VERDICT_NOT_RUN
    assert record.summary.startswith("Certified for 8k tokens (agentic). Scope: ")
    assert (
        ". 16k failed: answers started too late (gates first_output, turn). Cold first output was over 180 s"
        in record.summary
    )
    assert record.confidence.startswith("At 8k, 5 of 5 cold, 65 of 65 warm and 20 of 20 history turns met their")
    assert "Warm turns alone held at 32k" in record.confidence
    assert "%" not in record.confidence


def test_cold_turns_that_will_be_cancelled_go_before_the_cache_is_filled_for_warm_ones():
    model = Model(late=lambda tier, kind: (tier, kind) == (8192, COLD))
    below = changed(measure(model, agentic(1), level=LEVEL_QUICK), COLD, lambda _, turn: setattr(turn, "turn_ms", 1e5))
    evidence, planned = replace(below, profile=agentic(3)), []
    for _ in range(3):
        planned.append(run := next_run(evidence, climb_ladder(evidence)))
        taken = list(carry_out(run, model, random.Random(0)))
        for sample in taken:
            sample.nonce = "1"
        evidence = replace(evidence, samples=[*evidence.samples, *taken])

    assert [[step.kind for step in run.steps if step.kind in (COLD, WARM)] for run in planned] == [
        [COLD],
        [COLD],
        [WARM],
    ]
    assert planned[2].nonce == ""  # or nothing would show what a whole prefill costs


def test_warm_turns_are_spread_between_the_cold_ones():
    kinds = [sample.kind for sample in measure(Model(), agentic(1)).samples if sample.kind in (COLD, WARM)]

    assert [len(list(turns)) for kind, turns in itertools.groupby(kinds) if kind == WARM] == [3, 16, 16, 15, 15]


def test_nothing_is_claimed_above_a_failure():
    evidence = measure(Model(), agentic(3))

    def slow_at_8k(_, sample):
        sample.turn_ms *= 100 if sample.tier_tokens == 8192 else 1

    assert (judge(evidence).certified_context, judge(changed(evidence, WARM, slow_at_8k)).warm_context) == (16384, 0)


@pytest.mark.parametrize(
    ("wrong", "asked", "verdict"),
    [(0, 24, VERDICT_PASS), (1, 24, VERDICT_PASS), (3, 48, VERDICT_PASS), (14, 24, VERDICT_FAIL)],
)
def test_probes_are_extended_only_near_the_limit(wrong, asked, verdict):
    counter = itertools.count()
    model = Model(right=lambda tier, probe: tier is None or next(counter) not in range(1, 1 + wrong))

    tier = certify(model, agentic(1), level=LEVEL_QUICK).tiers[0]

    assert (tier.quality.total.count, tier.verdict) == (asked, verdict)


def test_an_easy_kind_of_probe_cannot_hide_the_loss_of_a_hard_one():
    counter = itertools.count()

    def right(tier, probe):
        return tier is None or probe.kind == pb.PROBE_KIND_LOOKUP or next(counter) % 11 >= 3  # together 0.86

    record = certify(Model(right=right), agentic(1))

    assert record.obstacle.startswith("4k failed: the model gave too many wrong answers (gate quality). ")
    assert "two-step probes were answered correctly" in record.obstacle


def test_a_kind_of_probe_that_the_model_cannot_do_is_said_to_be_left_out():
    record = certify(Model(right=lambda tier, probe: probe.kind == pb.PROBE_KIND_LOOKUP), agentic(1))

    left_out = "Two-step probes were left out, since the model got only 0 of 24 right even at short context."
    assert record.certified_context == 4096
    assert left_out in record.remarks
    assert any(left_out in gate.sentence for gate in record.tiers[0].gates)


def test_probes_that_are_sure_to_be_needed_share_a_run_and_the_edit_takes_the_cached_document():
    only_lookups = Model(right=lambda tier, probe: probe.kind == pb.PROBE_KIND_LOOKUP)

    runs = [past.run for past in measure(only_lookups, agentic(1), level=LEVEL_QUICK).runs[2:]]

    probe, edit = pb.TURN_KIND_PROBE, pb.TURN_KIND_EDIT
    assert [(run.short_context, [(step.kind, step.document) for step in run.steps]) for run in runs] == [
        (True, [(probe, 0), (probe, 1)]),
        (True, [(probe, 2), (probe, 3)]),
        (False, [(probe, 0), (probe, 1), (edit, 1)]),
    ]


def test_a_depth_without_a_hit_fails_whatever_the_score():
    profile = agentic(1)
    profile.quality.keep = 0.6

    record = certify(Model(right=lambda tier, probe: tier is None or probe.depth > 0.1), profile)

    assert "None of 16 facts from 0% to 9% of the context was found" in record.summary


def test_the_very_first_fact_is_never_allowed_to_go_missing():
    record = certify(Model(right=lambda tier, probe: tier is None or probe.depth > 0), agentic(1))

    assert "None of 8 facts at 0% of the context was found" in record.summary


@pytest.mark.parametrize(
    ("runs_out", "verdict"),
    [
        (lambda tier, probe: tier and probe.depth > 0.3, VERDICT_INCONCLUSIVE),
        (lambda tier, probe: tier and probe.depth < 0.1, VERDICT_INCONCLUSIVE),
        (lambda tier, probe: probe.kind == pb.PROBE_KIND_TWO_STEP, VERDICT_PASS),
        (lambda tier, probe: tier and probe.depth == 1 and probe.kind == pb.PROBE_KIND_TWO_STEP, VERDICT_PASS),
    ],
)
def test_probes_that_run_out_of_output_neither_pass_nor_fail_a_tier(runs_out, verdict):
    assert certify(Model(runs_out=runs_out), agentic(1)).tiers[0].verdict == verdict


def test_the_quick_turns_that_survived_a_tighter_cutoff_prove_nothing_under_a_looser_budget():
    tight = agentic(1, quality=False)
    tight.warm.first_output_ms = 2000
    evidence = measure(late_turns(4096, WARM, (60, 110)), tight)

    loose = judge(replace(evidence, profile=agentic(1, quality=False)))

    assert (judge(evidence).warm_context, loose.warm_context, loose.tiers[0].warm.hits) == (4096, 0, 0)


def test_a_cache_of_whole_blocks_passes_and_history_is_confirmed_in_each_round():
    def in_blocks(_, sample):
        sample.stable_tokens, sample.reused_tokens = 1969, 1632

    record = judge(changed(measure(Model(), agentic(1)), HISTORY, in_blocks))

    assert (record.certified_context, record.tiers[0].history.hits) == (4096, 20)


def test_a_one_shot_command_that_fails_is_reported_and_fails_no_gate():
    def fail(_, sample):
        sample.MergeFrom(pb.Sample(caller=pb.CALLER_ONE_SHOT, ending=pb.ENDING_ERROR))
        sample.error.CopyFrom(pb.Error(kind=pb.ERROR_KIND_CALLER, message="no such command"))

    record = judge(changed(measure(Model(), agentic(1)), pb.TURN_KIND_NEW_SESSION, fail))

    assert (record.certified_context, list(record.remarks)) == (4096, ["A one-shot turn failed: no such command."])


@pytest.mark.parametrize(("held_gb", "reservations"), [(11, ["placement_unchecked"]), (22.5, [])])
def test_a_large_cache_on_the_device_is_not_taken_for_weights(held_gb, reservations):
    cell = gpu_cell(window_tokens="128k")
    del cell.facts["offload"]
    evidence = measure(Model(), agentic(1), cell=cell)
    for sample in evidence.samples:
        sample.reading.backend_memory_bytes = held_gb * 1e9

    assert [reservation.code for reservation in judge(evidence).reservations] == reservations


def test_quality_is_held_to_the_models_own_score():
    def record(at_short_context):
        counter = itertools.count()
        model = Model(right=lambda tier, probe: next(counter) // 2 % 5 < (4 if tier else at_short_context))
        return certify(model, agentic(1))

    assert (record(4).certified_context, list(record(5).tiers[0].failed_gates)) == (4096, ["quality"])


def test_a_lost_device_fails_stability():
    def lose(index, sample):
        sample.reading.devices.add(id="0", lost=index == 7)

    record = judge(changed(measure(Model(), agentic(1)), WARM, lose))

    assert list(record.tiers[0].failed_gates) == ["stability"]
    assert "lost device 0" in record.summary


def test_memory_that_grows_with_each_new_context_is_a_cache_and_no_leak():
    def grow_by_run(_, sample):
        sample.reading.backend_memory_bytes = (1 + int(sample.run_id)) * 2**30

    assert judge(changed(measure(Model(), agentic(1)), WARM, grow_by_run)).certified_context == 4096


def test_a_turn_is_set_aside_for_another_process_on_the_device():
    def disturb(index, sample):
        if index < 3:
            sample.turn_ms = 10**6
            sample.reading.devices.add(id="0", other_busy_share=0.5)

    tier = judge(changed(measure(Model(), agentic(1)), WARM, disturb)).tiers[0]

    assert (tier.set_aside, tier.warm.misses, tier.warm.hits, list(tier.failed_gates)) == (3, 0, 62, [])


def test_the_bandwidth_rules_a_tier_out_without_a_run():
    evidence = measure(Model(), agentic(), cell=gpu_cell(bandwidth="100", window_tokens="32768"))
    record = judge(evidence)

    assert (record.certified_context, record.tiers[4].failed_gates[0]) == (32768, "decode_bound")
    assert not evidence.at(65536)
    assert "faster than the bound" in record.remarks[0]


def test_a_bound_does_not_bind_speculative_decoding():
    assert certify(Model(), agentic(), cell=gpu_cell(bandwidth="100", speculative="on")).certified_context == 131072


def test_memory_rules_a_tier_out_but_not_on_an_appliance():
    card, appliance = (
        certify(Model(), agentic(), cell=gpu_cell(12, device_kind=kind, window_tokens="32768"))
        for kind in ("gpu", "appliance")
    )

    assert (card.fits_context, card.tiers[4].failed_gates[0]) == (32768, "fit")
    assert (list(appliance.tiers[4].failed_gates), appliance.hardware_class) == (["clamp"], "specialist appliance")


@pytest.mark.parametrize("window", [{"window_tokens": "131072"}, {}], ids=["stated", "unknown"])
@pytest.mark.parametrize("too_little", [{"memory_gib": 6}, {"bandwidth": "10"}], ids=["memory", "bandwidth"])
def test_no_estimate_fails_a_tier_that_the_server_may_have_open(too_little, window):
    record = certify(Model(), agentic(), cell=gpu_cell(**too_little, **window))

    assert (record.certified_context, record.fits_context) == (131072, 131072)


def test_a_cell_that_fits_far_more_than_it_serves_is_a_capacity_cell():
    record = certify(Model(late=lambda tier, kind: tier > 8192), agentic(), cell=gpu_cell(memory_type="GDDR6X"))

    assert (record.fits_context, record.cell_reading) == (131072, "capacity cell")
    assert record.hardware_class == "24-32 GB mid-bandwidth card"


def test_the_drivers_word_beats_a_backend_that_claims_the_gpu():
    def on_the_cpu_in_truth(_, sample):
        sample.placement.CopyFrom(pb.Placement(accelerator_share=1, accelerator_bytes=7e9))
        sample.reading.CopyFrom(DeviceReading(devices=[DeviceState(id="0", used_memory_bytes=169 * 2**20)]))

    record = judge(changed(measure(Model(), agentic(1), cell=gpu_cell()), COLD, on_the_cpu_in_truth))

    assert (record.certified_context, list(record.tiers[0].failed_gates)) == (0, ["fallback"])
    assert "169.0 MiB" in record.summary


@pytest.mark.parametrize(("window", "certified"), [(4096, 4096), (4032, 4096), (4031, 0)])
def test_contenoxs_reserve_is_no_clamp(window, certified):
    assert certify(Model(), agentic(1), cell=known_cell(window_tokens=str(window))).certified_context == certified


@pytest.mark.parametrize("name", ["accelerator_model", "memory_bandwidth_gb_s", "kv_precision", "model_digest"])
def test_an_unknown_fact_keeps_the_figure_provisional(name):
    cell = known_cell()
    del cell.facts[name]

    record = certify(Model(), agentic(1), cell=cell)

    assert (record.certified_context, record.provisional_context) == (0, 4096)
    assert name in record.reservations[0].sentence


def test_a_record_expires_thirty_days_after_its_oldest_sample():
    evidence = measure(Model(), agentic(1))
    for sample in evidence.samples:
        sample.started_at.FromDatetime(NOW - timedelta(days=1))

    assert judge(evidence).expires_at.ToDatetime(UTC) == NOW + timedelta(days=29)


def test_the_forecast_is_of_the_right_size_and_ends_at_zero():
    evidence = measure(Model(), agentic(1))
    for sample in evidence.samples:
        if sample.kind in (pb.TURN_KIND_PROBE, pb.TURN_KIND_SMALL):
            sample.turn_ms = 1200  # their answers are short
    early = replace(evidence, samples=evidence.samples[:6], runs=evidence.runs[:1])
    true_s = sum(sample.turn_ms for sample in evidence.samples[6:]) / 1000

    assert true_s / 2 < remaining_s(early, climb_ladder(early)) < true_s * 2
    assert remaining_s(evidence, climb_ladder(evidence)) == 0


def disturbed(strikes, times):
    """The record of a sound cell, when some runs end early. `strikes` gives a run's error, or False to spare it."""
    rng, samples, runs, struck = random.Random(0), [], [], 0
    while run := next_run(
        evidence := Evidence(known_cell(), agentic(2), LEVEL_FULL, samples, runs), climb_ladder(evidence)
    ):
        run.id, error = str(len(runs)), strikes(run) if struck < times else False
        taken = list(carry_out(run, Model(), rng))[: None if error is False else 4]
        samples, runs, struck = [*samples, *taken], [*runs, PastRun(run, error or None)], struck + (error is not False)
    assert struck == times
    return judge(evidence)


def follows_another(run, kind):
    return kind in [step.kind for step in run.steps[1:]]


def test_a_probes_timeout_is_not_held_against_the_edit_that_was_to_follow_it():
    timeout = pb.Error(kind=pb.ERROR_KIND_TIMEOUT)

    assert disturbed(lambda run: follows_another(run, pb.TURN_KIND_EDIT) and timeout, 1).certified_context == 8192


def test_warm_blocks_that_are_cut_short_use_up_no_tries_of_the_history_behind_them():
    assert disturbed(lambda run: follows_another(run, HISTORY) and None, 3).certified_context == 8192
