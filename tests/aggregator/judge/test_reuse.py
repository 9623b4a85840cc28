"""Which caches count as reusing the stable context."""

import dataclasses

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.bundle_pb2 import Basis
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert_aggregator.judge.evidence import PASS
from tests.support.caches import Server, blocks, checkpoint, exact, keeps_at_most, keeps_share, off
from tests.support.simulator import agentic, judge, known_cell

K = 1024
HYBRID = {"784": blocks(784), "2096": blocks(2096), "512 back": checkpoint(512), "2048 back": checkpoint(2048)}
LEAKY = {
    "off": off,
    "half": keeps_share(0.5),
    "four fifths": keeps_share(0.8),
    "2k": keeps_at_most(2048),
    "half in blocks": lambda shared, last: blocks(784)(shared // 2, last),
}


def ladder(*tiers, quality=True):
    profile = agentic(quality=quality)
    profile.tiers[:] = tiers
    if tiers[0] < 4 * K:
        profile.workload.MergeFrom(type(profile.workload)(output_tokens=32, suffix_tokens=48, history_turns=2))
    return profile


def said(record, index=0):
    return " ".join(gate.sentence for gate in record.tiers[index].gates if gate.gate == "warm_state")


@pytest.mark.parametrize("counter", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.parametrize("tiers", [[4 * K], [4 * K, 8 * K], [512, 2 * K, 4 * K]])
@pytest.mark.parametrize("cache", HYBRID)
def test_blocks_and_checkpoints_pass_at_every_tier(cache, tiers, counter):
    record = Server(HYBRID[cache], counter).certify(ladder(*tiers))

    assert record.warm_context == tiers[-1], record.summary


@pytest.mark.parametrize("quality", [True, False])
def test_a_checkpoint_is_confirmed_on_one_tier_and_the_sentence_says_what_it_costs(quality):
    record = Server(checkpoint(2048)).certify(ladder(4 * K, quality=quality), level=LEVEL_FULL)

    assert record.warm_context == 4 * K
    assert "computed about 1796 tokens of it again" in said(record)
    assert "50% of a context of 3568 tokens was reused, against 0% of one of 492" in said(record)


def test_one_round_renews_a_checkpoint_but_not_a_cache_that_has_begun_to_lose_more():
    profile = ladder(4 * K, 8 * K)
    basis = Basis(record=Server(checkpoint(1024)).certify(profile, level=LEVEL_FULL))

    same = Server(checkpoint(1024)).measure(profile, seed=1, level=LEVEL_FULL, basis=basis)
    worse = Server(keeps_share(0.8)).certify(profile, level=LEVEL_FULL, basis=basis)

    assert (judge(same).certified_context, len(same.at(8 * K, pb.TURN_KIND_COLD)), same.at(4 * K)) == (8 * K, 1, [])
    assert worse.certified_context == 0


def test_the_size_of_a_block_is_named():
    assert "whole blocks of 784 tokens" in said(Server(blocks(784)).certify(ladder(4 * K, 8 * K)))


def test_the_budgets_hold_for_what_is_computed_again():
    profile = ladder(4 * K)
    profile.warm.first_output_ms = 300

    assert Server(exact).certify(profile).warm_context == 4 * K
    assert Server(checkpoint(2048)).certify(profile).tiers[0].failed_gates == ["first_output"]


@pytest.mark.parametrize("tiers", [[4 * K, 8 * K, 16 * K], [K, 2 * K, 4 * K, 8 * K, 16 * K]])
@pytest.mark.parametrize("cache", LEAKY)
def test_a_larger_tier_takes_back_what_looked_like_one_block(cache, tiers):
    record = Server(LEAKY[cache]).certify(ladder(*tiers))

    truly_cached = 2 * K if cache == "2k" and tiers[0] == K else 0
    assert (record.cold_context, record.warm_context) == (16 * K, truly_cached)
    assert "(gate warm_state)" in record.summary


@pytest.mark.parametrize("quality", [True, False])
@pytest.mark.parametrize(("cache", "tier"), [("off", K), ("off", 4 * K), ("half", K), ("half", 4 * K), ("2k", 4 * K)])
def test_a_cache_that_loses_a_share_fails_a_ladder_of_one_tier(cache, tier, quality):
    record = Server(LEAKY[cache]).certify(ladder(tier, quality=quality))

    assert (record.warm_context, record.tiers[0].failed_gates) == (0, ["warm_state"])


@pytest.mark.parametrize("cache", [off, blocks(2096)])
def test_a_tier_that_reused_nothing_fails_when_the_larger_one_cannot_be_measured(cache):
    record = Server(cache).certify(ladder(K, 8 * K), level=LEVEL_FULL, cell=known_cell(window_tokens="1024"))

    assert (record.warm_context, record.tiers[0].failed_gates) == (0, ["warm_state"])
    assert "a larger tier would tell" in record.summary


def test_a_record_of_an_unfinished_ladder_gives_no_credit():
    evidence = Server(blocks(2096)).measure(ladder(K, 8 * K))
    so_far = [sample for sample in evidence.samples if sample.tier_tokens == K]

    assert judge(evidence).warm_context == 8 * K
    assert judge(dataclasses.replace(evidence, samples=so_far)).warm_context == 0


def test_a_cache_that_gives_out_at_depth_keeps_the_tiers_that_showed_its_bound():
    server = Server(lambda shared, last: 0 if shared > 9 * K else checkpoint(2048)(shared, last))

    assert server.certify(ladder(4 * K, 8 * K, 16 * K)).warm_context == 8 * K


@pytest.mark.parametrize("cache", [exact, checkpoint(2048)])
def test_input_that_is_cut_says_nothing_about_the_cache(cache):
    def cut(sample):
        if sample.prompt_tokens > 5 * K:
            sample.prompt_tokens = K
            sample.reused_tokens = min(sample.reused_tokens, K - 256)

    record = Server(cache, change=cut).certify(ladder(4 * K, 8 * K))

    assert (record.warm_context, record.tiers[1].failed_gates) == (4 * K, ["clamp"]), record.summary


def test_a_small_context_that_is_sometimes_lost_whole_is_no_block():
    def forget(sample):
        if sample.kind == pb.TURN_KIND_WARM and sample.index % 4 == 0:
            sample.reused_tokens = 0

    record = Server(change=forget).certify(ladder(K), level=LEVEL_FULL)

    assert record.tiers[0].failed_gates == ["warm_state"]


def quick_prefill(cache):
    return Server(cache, counter=False, fixed_ms=60, prefill_ms_per_token=0.01, jitter=0.08)


@pytest.mark.parametrize(("cache", "failed"), [(exact, []), (off, ["warm_state"])])
def test_a_fixed_cost_takes_more_turns_to_judge(cache, failed):
    tier = quick_prefill(cache).certify(ladder(4 * K, quality=False)).tiers[0]

    assert (tier.failed_gates, tier.cold.hits, tier.warm.hits) == (failed, 6, 8)


@pytest.mark.long
@pytest.mark.parametrize("tiers", [[4 * K], [4 * K, 8 * K, 16 * K]])
@pytest.mark.parametrize(("cache", "least", "most"), [(exact, 19, 20), (off, 0, 0)])
def test_without_a_counter_a_fixed_cost_does_not_hide_the_cache_nor_does_noise_make_one(cache, least, most, tiers):
    server = quick_prefill(cache)

    records = [server.certify(ladder(*tiers, quality=False), seed) for seed in range(20)]

    assert least <= sum(record.warm_context == tiers[-1] for record in records) <= most
    assert least <= sum(record.tiers[0].warm.verdict == PASS for record in records) <= most


def test_a_stated_block_size_shows_a_bound_and_excuses_no_larger_loss():
    cell = known_cell()
    cell.capacity.cache_block_tokens = 784

    whole_blocks = Server(blocks(784)).certify(ladder(4 * K, quality=False), cell=cell)
    half = Server(LEAKY["half in blocks"]).certify(ladder(4 * K, 8 * K), cell=cell)

    assert whole_blocks.warm_context == 4 * K
    assert "states that its cache keeps whole blocks of 784" in said(whole_blocks)
    assert half.warm_context == 0
