"""What must hold for any evidence."""

import copy
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.record_pb2 import VERDICT_FAIL, VERDICT_PASS
from tests.support.simulator import Model, agentic, certify, judge, measure

LATENCY_GATES = ("first_output", "decode", "turn")
SOUND = measure(Model(), agentic(1))

evidence_with_misses = st.builds(
    lambda rate, late_ms, seed: measure(Model(lambda *_: rate, late_ms=late_ms), agentic(2, quality=False), seed),
    st.sampled_from([0.02, 0.05, 0.3, 0.9]),
    st.sampled_from([11_000, 130_000, 200_000]),
    st.integers(0, 10_000),
)


def latency_gates(record, verdict):
    return {
        (tier.tokens, gate.gate, gate.stops_cold)
        for tier in record.tiers
        for gate in tier.gates
        if gate.gate in LATENCY_GATES and gate.verdict == verdict
    }


def assert_no_better(before, after):
    """Warm and history turns share a climb, so a gate has passed only if neither has failed it."""
    passed = latency_gates(after, VERDICT_PASS) - latency_gates(after, VERDICT_FAIL)
    assert not latency_gates(before, VERDICT_FAIL) & passed
    assert after.screened_context <= before.screened_context
    assert after.cold_context <= before.cold_context
    assert after.warm_context <= before.warm_context


@settings(max_examples=25)
@given(evidence_with_misses, st.randoms(use_true_random=False), st.floats(1, 50))
@pytest.mark.long
def test_slower_samples_never_turn_a_failure_into_a_pass(evidence, rng, factor):
    samples = copy.deepcopy(evidence.samples)
    for sample in rng.sample(samples, rng.randint(1, min(4, len(samples)))):
        field = rng.choice(["first_output_ms", "decode_ms_per_token", "turn_ms"])
        if sample.HasField(field):
            setattr(sample, field, getattr(sample, field) * factor)

    assert_no_better(judge(evidence), judge(replace(evidence, samples=samples)))


@settings(max_examples=25)
@given(evidence_with_misses, st.lists(st.floats(0.01, 1), min_size=5, max_size=5))
@pytest.mark.long
def test_tighter_budgets_never_turn_a_failure_into_a_pass(evidence, factors):
    profile = copy.deepcopy(evidence.profile)
    profile.decode_ms_per_token *= factors.pop()
    for budget in (profile.cold, profile.warm):
        budget.first_output_ms *= factors.pop()
        budget.turn_ms *= factors.pop()

    assert_no_better(judge(evidence), judge(replace(evidence, profile=profile)))


def any_evidence(rng):
    """Return the evidence of a ladder with late turns, which is then damaged and put under other budgets."""
    profile = agentic(2, quality=False)
    profile.workload.history_turns = rng.choice([2, 2, 4])
    rates = {kind: rng.choice([0, 0, 0.01, 0.03, 0.1]) for kind in range(pb.TURN_KIND_SMALL + 1)}  # a ladder's kinds
    model = Model(lambda tier, kind: rates[kind], late_ms=rng.choice([11_000, 130_000, 200_000]))
    evidence = measure(model, profile, rng.random(), rng.choice([LEVEL_FULL, LEVEL_FULL, LEVEL_QUICK]))
    samples = list(evidence.samples)
    for _ in range(rng.choice([0, 1, 3])):
        copied = copy.deepcopy(rng.choice([sample for sample in samples if not sample.short_context]))
        field = rng.choice(["first_output_ms", "decode_ms_per_token", "turn_ms"])
        setattr(copied, field, getattr(copied, field) * rng.choice([1.5, 12, 200]))
        samples.insert(rng.randrange(len(samples) + 1), copied)
    if rng.random() < 0.3:
        samples = samples[: rng.randrange(len(samples))]
    if rng.random() < 0.3:
        profile.cold.turn_ms *= rng.uniform(0.04, 2)
        profile.warm.first_output_ms *= rng.uniform(0.1, 2)
    return replace(evidence, samples=samples, level=rng.choice([evidence.level, LEVEL_FULL]))


def claimed_turns(record):
    """Yield the turns of each kind, with their budget, at every tier up to what the record claims for that kind."""
    both = max(record.certified_context, record.provisional_context, record.screened_context)
    for tier in record.tiers:
        if tier.tokens <= max(both, record.cold_context):
            yield tier.cold, record.profile.cold
        if tier.tokens <= max(both, record.warm_context):
            yield tier.warm, record.profile.warm
            yield tier.history, record.profile.warm


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.long)])
@pytest.mark.long
def test_no_record_claims_a_tier_whose_printed_p95_is_over_budget(seeds):
    claims_beside_a_miss = 0
    for seed in seeds:
        record = judge(any_evidence(random.Random(seed)))
        for turns, budget in claimed_turns(record):
            assert 0 < turns.first_output_ms.p95 <= budget.first_output_ms, seed
            assert 0 < turns.turn_ms.p95 <= budget.turn_ms, seed
            assert 0 < turns.decode_ms_per_token.p95 <= record.profile.decode_ms_per_token, seed
            claims_beside_a_miss += turns.misses > 0

    assert claims_beside_a_miss >= len(seeds) / 10


def test_the_evidence_that_the_next_tests_damage_is_certified():
    assert judge(SOUND).certified_context == 4096


@settings(max_examples=40)
@given(
    st.sampled_from(
        [i for i, s in enumerate(SOUND.samples) if s.kind not in (pb.TURN_KIND_LOAD, pb.TURN_KIND_NEW_SESSION)]
    )
)
def test_no_sample_can_be_missed(index):
    assert judge(replace(SOUND, samples=SOUND.samples[:index] + SOUND.samples[index + 1 :])).certified_context == 0


@pytest.mark.parametrize("kind", [pb.TURN_KIND_COLD, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY])
@pytest.mark.parametrize(
    "field", ["first_output_ms", "decode_ms_per_token", "turn_ms", "prompt_tokens", "completion_tokens", "ending"]
)
def test_a_missing_figure_is_not_a_fast_one(kind, field):
    samples = copy.deepcopy(SOUND.samples)
    [sample for sample in samples if sample.kind == kind][-1].ClearField(field)

    assert judge(replace(SOUND, samples=samples)).certified_context == 0


@pytest.mark.parametrize(
    ("kind", "field"),
    [(pb.TURN_KIND_WARM, "reused_tokens"), (pb.TURN_KIND_PROBE, "probe"), (pb.TURN_KIND_EDIT, "probe")],
)
def test_missing_proof_of_reuse_or_quality_never_passes(kind, field):
    samples = copy.deepcopy(SOUND.samples)
    for sample in samples:
        if sample.kind == kind:
            sample.ClearField(field)

    assert judge(replace(SOUND, samples=samples)).certified_context == 0


def test_no_evidence_claims_nothing():
    record = judge(replace(SOUND, samples=[], runs=[]))

    assert (record.cold_context, record.warm_context, record.screened_context, record.certified_context) == (0, 0, 0, 0)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("late_kind", [pb.TURN_KIND_COLD, pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY])
def test_a_cell_whose_late_turns_are_cancelled_still_fails(seed, late_kind):
    """The turns that did finish are all fast."""
    rate = 0.25 if late_kind == pb.TURN_KIND_WARM else 1

    record = certify(Model(late=lambda tier, kind: rate * (kind == late_kind)), agentic(1, quality=False), seed)

    assert (record.provisional_context, record.tiers[0].failed_gates[0]) == (0, "first_output")


def test_a_number_in_an_unfinished_thought_is_no_answer():
    samples = copy.deepcopy(SOUND.samples)
    for sample in samples:
        sample.ended_while_thinking = sample.kind == pb.TURN_KIND_PROBE

    record = judge(replace(SOUND, samples=samples))

    assert record.certified_context == 0
    assert "raise output_tokens" in record.obstacle
