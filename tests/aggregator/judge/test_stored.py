"""Fresh turns against an earlier job's samples."""

import copy
from dataclasses import replace

import pytest

from benchmarks.curves import MACHINES
from benchmarks.noisy import Noise, NoisyCell
from benchmarks.placing import TOP, Row, profile_for
from benchmarks.renewals import nothing_yet, recheck, share_agreeing
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.judge.climb import stored
from ctxcert_aggregator.judge.climb.stored import Change
from ctxcert_aggregator.judge.evidence import PastRun
from ctxcert_aggregator.judge.samples.probes import PROBE_KINDS
from tests.support.caches import Server, blocks, checkpoint, off
from tests.support.simulator import agentic, judge

MACHINE = MACHINES[0]
PROFILE = profile_for(MACHINE, Row(name=""))
SOUND = Noise()


def cell(noise, seed=0):
    return NoisyCell(MACHINE, PROFILE, noise, seed)


def screened(noise=SOUND):
    return cell(noise).climb(nothing_yet(PROFILE, LEVEL_QUICK))[0]


def at_depth(fault):
    """Return an agent whose turns at the top tier are changed by `fault`."""

    def carry_out(run):
        for sample in cell(SOUND, run.id).carry_out(run):
            if run.tier_tokens == TOP and not run.short_context:
                fault(sample)
            yield sample

    return carry_out


def test_one_cold_and_two_warm_turns_at_the_highest_tier_are_enough():
    evidence, disagreement = recheck(screened(), cell(SOUND, 1).carry_out)

    fresh = [(sample.tier_tokens, sample.kind) for sample in evidence.fresh.samples]
    assert fresh == [(TOP, kind) for kind in (pb.TURN_KIND_LOAD, pb.TURN_KIND_COLD, *[pb.TURN_KIND_WARM] * 2)]
    assert disagreement is None
    assert [source.what for source in judge(evidence).borrowed] == ["stored_samples"]


def test_a_tier_above_one_that_is_still_to_be_measured_is_tried_too():
    evidence = screened()
    profile = copy.deepcopy(PROFILE)
    profile.tiers.insert(0, 3072)

    assert stored.recheck(replace(evidence, profile=profile, stored_runs=len(evidence.runs))).tier_tokens == TOP


def test_a_job_with_only_its_own_samples_takes_no_fresh_turn():
    assert stored.recheck(screened()) is None


@pytest.mark.parametrize(("slower", "words"), [(1.6, "were slower"), (2.4, "at 32k")])
def test_slower_turns_disagree(slower, words):
    _, disagreement = recheck(screened(), cell(Noise(slower=slower)).carry_out)

    assert disagreement.change == Change.WORSE
    assert words in disagreement.sentence


@pytest.mark.parametrize(
    "server",
    [
        Server(blocks(784)),
        Server(checkpoint(2048)),
        Server(checkpoint(2048), counter=False),
        Server(counter=False),
        Server(counter=False, fixed_ms=60, prefill_ms_per_token=0.01),
    ],
    ids=["blocks", "checkpoint", "checkpoint by timing", "by timing", "fixed cost"],
)
def test_every_kind_of_cache_agrees_with_itself_and_not_with_none(server):
    evidence = server.measure(agentic(tiers=1))
    assert judge(evidence).warm_context

    assert recheck(evidence, server.carry_out)[1] is None
    server.cache = off
    assert recheck(evidence, server.carry_out)[1] is not None


def test_a_small_context_that_is_now_lost_is_not_taken_for_one_block():
    profile = agentic()
    profile.tiers[:] = [1024, 2048]
    profile.workload.output_tokens = profile.workload.suffix_tokens = 32
    server = Server()
    evidence = server.measure(profile)
    server.cache = off

    assert recheck(evidence, server.carry_out)[1].change == Change.WORSE


def test_a_window_that_has_shrunk_disagrees():
    _, disagreement = recheck(screened(), at_depth(lambda sample: setattr(sample, "window_tokens", 4096)))

    assert disagreement == stored.Disagreement(Change.WORSE, "fresh turns at 32k failed the gate clamp")


@pytest.mark.parametrize(
    "fault",
    [Noise(slower=2.4), Noise(recall=dict.fromkeys(PROBE_KINDS, 0.3)), Noise(usual_recall=0.1)],
    ids=["slow", "forgets at depth", "cannot read"],
)
def test_a_failure_stays_until_it_is_mended(fault):
    failed = screened(fault)

    assert judge(failed).provisional_context < TOP
    assert recheck(failed, cell(fault, 1).carry_out)[1] is None
    assert recheck(failed, cell(SOUND, 1).carry_out)[1].change == Change.BETTER


def test_one_sound_turn_does_not_undo_stalls_that_took_many_to_show():
    stalling = Noise(stalls=lambda kind, tier: 0.2 * (kind == pb.TURN_KIND_WARM and tier == TOP))
    failed, ladder = cell(stalling).climb()

    assert ladder.rungs[-1].failures
    assert recheck(failed, cell(SOUND, 1).carry_out)[1] is None


def test_samples_support_nothing_while_no_fresh_turn_can_be_taken():
    evidence = screened()
    evidence = replace(evidence, stored_runs=len(evidence.runs))
    down = pb.Error(kind=pb.ERROR_KIND_SETUP, message="no contenox")

    evidence = replace(evidence, runs=[*evidence.runs, PastRun(stored.recheck(evidence), down)])

    assert stored.recheck(evidence).change == Change.UNKNOWN


def test_a_changed_profile_needs_fresh_turns_only_if_a_claim_rises():
    evidence = screened()
    record = judge(evidence)
    again = replace(evidence, stored_runs=len(evidence.runs), rejudged=record)
    assert stored.recheck(again) is None

    record.provisional_context //= 2

    assert stored.recheck(again).tier_tokens == TOP


@pytest.mark.long
def test_a_sound_noisy_cell_almost_always_agrees():
    assert share_agreeing(jitter=0.07, slower=1, level=LEVEL_QUICK, cells=60) >= 0.95
