"""Caches, loads and proxies, through the whole command."""

import contextlib
import random

import pytest

from tests.support.caches import Buffering, Caching, Unloading, blocks, checkpoint, keeps_share

USUAL_WORKLOAD = {"tiers": [4096], "output_tokens": 256, "suffix_tokens": 256, "history_turns": 4}


@pytest.fixture
def certify_on(certify):
    """Return a function that certifies a backend and then stops it."""

    def run(backend, *arguments, **options):
        with contextlib.ExitStack() as stack:
            stack.callback(backend.die)
            return certify(backend.url, *arguments, **options)

    return run


@pytest.mark.long
@pytest.mark.parametrize("cache", [blocks(784), checkpoint(2048)], ids=["blocks", "checkpoint"])
def test_a_hybrid_model_s_cache_passes_at_4k(certify_on, stand_in, cache):
    result = certify_on(Caching(cache, decode_ms=0.1), "--contenox", stand_in, policy=USUAL_WORKLOAD)

    assert (result.status, result.record["warm_context"]) == (0, 4096), result.record["summary"]
    assert "does not grow with the context" in result.said("warm_state", 4096)


@pytest.mark.long
def test_a_tier_smaller_than_a_block_is_settled_by_the_next(certify_on):
    result = certify_on(Caching(blocks(784)), "--tiers", "512,1k")

    assert (result.tier(512)["verdict"], result.record["warm_context"]) == ("VERDICT_PASS", 1024)


@pytest.mark.long
@pytest.mark.parametrize("tiers", ["4k", "4k,8k"])
def test_a_cache_that_loses_half_is_not_taken_for_a_checkpoint(certify_on, tiers):
    result = certify_on(Caching(keeps_share(0.5), window=8192), "--tiers", tiers)

    assert (result.record["warm_context"], result.tier(4096)["failed_gates"]) == (0, ["warm_state"])


@pytest.mark.long
@pytest.mark.parametrize(("cache", "warm_context"), [("last", 4096), ("off", 0)])
def test_a_fixed_cost_does_not_hide_the_cache_from_timing(scripted, certify, cache, warm_context):
    rng = random.Random(1)
    backend = scripted(
        usage="no_details", cache=cache, prefill_ms_per_token=0.012, on_turn=lambda turn: rng.uniform(0.055, 0.065)
    )

    result = certify(backend.url, "--tiers", "4k")

    assert result.record["warm_context"] == warm_context, result.record["summary"]


def test_a_keep_alive_of_0_is_named(certify_on):
    result = certify_on(Unloading(load_s=0.02))

    assert result.tier()["failed_gates"] == ["warm_state"]
    assert "The model is unloaded between turns" in result.record["summary"]
    assert "OLLAMA_KEEP_ALIVE=-1" in result.record["summary"]
    assert "prompt cache on" not in result.stdout


@pytest.mark.long
@pytest.mark.parametrize(("held_share", "through_contenox"), [(1, False), (1, True), (0.6, False)])
def test_a_proxy_that_replays_the_answer_gets_no_time_per_token(certify_on, stand_in, held_share, through_contenox):
    backend = Buffering(held_share=held_share, token_ms=30, dialect="openai")
    route = ["--contenox", stand_in] if through_contenox else []

    result = certify_on(backend, *route, policy={"decode_ms_per_token": 22})

    assert (result.status, result.tier()["warm"]["decode_ms_per_token"]["count"]) == (3, 0)
    assert "turn buffering off" in result.record["summary"]
