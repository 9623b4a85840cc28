"""Each gate passes and fails, through the whole command against a scripted backend."""

import itertools

import pytest

from tests.support.command import DECLARED, WITH_QUALITY

GATES = {"fit", "fallback", "clamp", "first_output", "decode", "turn", "quality", "stability", "stalls", "warm_state"}
ON_A_GPU = [fact.replace("device_kind=cpu", "device_kind=gpu") for fact in DECLARED]


@pytest.mark.long
def test_a_sound_cell_passes_every_gate_and_is_certified(scripted, certify, stand_in):
    backend = scripted()

    result = certify(
        backend.url, "--contenox", stand_in, "--level", "full", "--tiers", "1k,2k", *DECLARED, policy=WITH_QUALITY
    )

    record = result.record
    top = result.tier(2048)
    assert result.status == 0
    assert (record["certified_context"], record["provisional_context"], record["reservations"]) == (2048, 0, [])
    assert record["result_class"] == "RESULT_CLASS_CONTENOX_PRODUCT_PATH"
    assert {gate["gate"] for gate in top["gates"]} == GATES
    assert {gate["verdict"] for gate in top["gates"]} == {"VERDICT_PASS"}
    assert (top["cold"]["turn_ms"]["count"], top["warm"]["turn_ms"]["count"]) == (5, 65)
    assert (top["warm"]["confirmed"], result.tier(1024)["warm"]["confirmed"]) == (True, False)
    assert top["quality"]["by_kind"] == {"lookup": {"hits": 60, "count": 60}, "two_step": {"hits": 60, "count": 60}}
    assert record["short_context_quality"]["total"] == {"hits": 120, "count": 120}
    assert [(step["from_tokens"], step["to_tokens"]) for step in record["growth_slope"]] == [(1024, 2048)]
    assert [(row["kind"], row["caller"], row["stable_reused"]) for row in record["reuse_slope"][:6]] == [
        ("TURN_KIND_COLD", "CALLER_ACP", False),
        ("TURN_KIND_WARM", "CALLER_ACP", True),
        ("TURN_KIND_HISTORY", "CALLER_ACP", True),
        ("TURN_KIND_HISTORY", "CALLER_ACP", True),
        ("TURN_KIND_NEW_SESSION", "CALLER_ACP", True),
        ("TURN_KIND_NEW_SESSION", "CALLER_ONE_SHOT", True),
    ]
    assert len(record["provenance"]["sample_ids"]) == len(backend.turns)


@pytest.mark.long
def test_raw_evidence_is_only_ever_provisional(scripted, certify):
    result = certify(scripted().url, "--level", "full", *DECLARED, policy=WITH_QUALITY)

    assert result.status == 0
    assert (result.record["certified_context"], result.record["provisional_context"]) == (0, 1024)
    assert [reservation["code"] for reservation in result.record["reservations"]] == ["raw"]


def test_an_estimate_fails_fit_only_beyond_the_window_that_is_being_served(scripted, certify):
    backend = scripted(weights_bytes=40 * 2**30, window=1024)

    result = certify(backend.url, *DECLARED, "--tiers", "1k,2k")

    assert (result.record["provisional_context"], result.record["fits_context"]) == (1024, 1024)
    assert "served a turn" in result.said("fit")
    assert "16.0 GiB available" in result.said("fit", 2048)
    assert max(len(turn.prompt) for turn in backend.turns) <= 1024


def test_running_out_of_memory_fails_fit(scripted, certify):
    backend = scripted(on_turn=lambda turn: "out_of_memory" if len(turn.prompt) > 1500 else None)

    result = certify(backend.url, "--tiers", "1k,2k")

    assert (result.tier(2048)["failed_gates"], result.record["fits_context"]) == (["fit"], 1024)


@pytest.mark.long
def test_a_split_that_nobody_asked_for_fails_fallback_until_it_is_accepted(scripted, certify):
    backend = scripted(dialect="ollama", accelerator_share=0.6, prefill_ms_per_token=0.5)

    unasked = certify(backend.url, *ON_A_GPU)
    accepted = certify(backend.url, *ON_A_GPU, "--fact", "offload=partial")

    assert (unasked.status, unasked.tier()["failed_gates"]) == (1, ["fallback"])
    assert "declare the fact offload=partial" in unasked.said("fallback")
    assert (accepted.status, accepted.record["scope"]["offload"]) == (0, "partial")
    assert "part of the model in host memory" in accepted.record["summary"]
    assert accepted.record["cell"]["id"] != unasked.record["cell"]["id"]


def test_placement_that_nothing_shows_is_never_certified(scripted, certify):
    result = certify(scripted().url, *ON_A_GPU)

    assert "placement_unchecked" in [reservation["code"] for reservation in result.record["reservations"]]


def test_a_window_divided_among_slots_fails_clamp(scripted, certify):
    result = certify(scripted(window=8192, slots=4).url, "--tiers", "8k,16k,32k")

    assert [tier["verdict"] for tier in result.record["tiers"]] == ["VERDICT_PASS", "VERDICT_FAIL", "VERDICT_NOT_RUN"]
    assert result.tier(16384)["failed_gates"] == ["clamp"]
    assert "each of the 4 slots has 8192; raise --ctx-size or lower --parallel" in result.record["summary"]
    assert (result.record["cell"]["facts"]["slots"]["number"], result.record["concurrency"]) == (4, 1)


def test_input_dropped_without_an_error_fails_clamp(scripted, certify):
    result = certify(scripted(cuts_to=1100).url, "--tiers", "1k,2k", "--require", "2k")

    assert (result.status, result.tier(2048)["failed_gates"]) == (1, ["clamp"])
    assert "prompt tokens were dropped" in result.said("clamp", 2048)


def test_overflow_fails_clamp_and_not_stability(scripted, certify):
    result = certify(scripted(on_turn=lambda turn: "overflow" if turn.is_timed else None).url)

    assert (result.tier()["failed_gates"], result.tier()["errors"]) == (["clamp"], {"overflow": 1})


def test_slow_cold_prefill_stops_only_the_cold_climb(scripted, certify):
    backend = scripted(on_turn=lambda turn: 2 if turn.is_timed and turn.reused < 100 else None)

    result = certify(backend.url, "--tiers", "1k,2k", policy={"cold.first_output_ms": 200})

    cold = result.tier()["cold"]
    assert (result.status, result.tier()["failed_gates"]) == (1, ["first_output"])
    assert (cold["misses"], cold["first_output_ms"]["lower_bounds"]) == (2, 2)
    assert (result.record["cold_context"], result.record["warm_context"]) == (0, 2048)
    assert result.tier(2048)["cold"]["verdict"] == "VERDICT_NOT_RUN"


@pytest.mark.parametrize(("gate", "budget"), [("decode", {"decode_ms_per_token": 10}), ("turn", {"warm.turn_ms": 300})])
def test_slow_decoding_fails_the_budget_that_it_misses(scripted, certify, gate, budget):
    result = certify(scripted(decode_ms=25).url, policy=budget)

    assert (result.status, result.tier()["failed_gates"], result.record["warm_context"]) == (1, [gate], 0)
    assert "against a budget of" in result.record["summary"]


def test_a_model_that_loses_facts_in_long_contexts_fails_quality(scripted, certify):
    backend = scripted(reads=lambda system, depth, steps: len(system) < 3000 or depth > 0.7)

    result = certify(backend.url, "--tiers", "1k,2k", policy=WITH_QUALITY)

    assert (result.record["provisional_context"], result.tier(2048)["failed_gates"]) == (1024, ["quality"])
    assert [band["hits"] for band in result.tier(2048)["quality"]["by_depth"]] == [0, 0, 0, 0, 4, 4]


def test_a_kind_that_fails_at_short_context_is_not_held_against_depth(scripted, certify):
    result = certify(scripted(reads=lambda system, depth, steps: steps == 1).url, policy=WITH_QUALITY)

    assert result.tier()["verdict"] == "VERDICT_PASS"
    assert result.tier()["quality"]["by_kind"] == {"lookup": {"hits": 24, "count": 24}}
    assert result.record["short_context_quality"]["by_kind"]["two_step"] == {"hits": 0, "count": 24}


@pytest.mark.long
def test_latency_that_keeps_growing_fails_stability(scripted, certify):
    delays = (0.03 * index for index in itertools.count())
    backend = scripted(on_turn=lambda turn: next(delays) if turn.is_timed and len(turn.prompt) > 500 else None)

    result = certify(backend.url, "--level", "full", policy={"least_load_s": 0})

    assert (result.status, result.tier()["failed_gates"]) == (1, ["stability"])
    assert "turn time rose from" in result.said("stability")


def test_no_prompt_cache_fails_warm_state_and_leaves_cold_standing(scripted, certify):
    result = certify(scripted(cache="off").url)

    assert (result.status, result.tier()["failed_gates"]) == (1, ["warm_state"])
    assert (result.record["cold_context"], result.record["warm_context"]) == (1024, 0)


def test_an_edit_that_is_answered_with_the_old_value_fails_warm_state(scripted, certify):
    result = certify(scripted(cache="stale").url, policy=WITH_QUALITY)

    assert result.tier()["failed_gates"] == ["warm_state"]
    assert "stale state" in result.said("warm_state")
