"""The demo's own engine, and the gates that a real engine fails."""

import os
import statistics

import pytest

from ctxcert_cli.demo import convert
from ctxcert_cli.demo.model import download


@pytest.mark.long
@pytest.mark.alone
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path, model, installed):
    options = ["--demo", "--tiers", "512", "--state-dir", "state", "--json"]
    result = installed.ctxcert("certify", *options, cwd=tmp_path, PATH=os.defpath)

    record = result.record
    assert (result.status, record["provisional_context"], record["certified_context"]) == (0, 512, 0)
    assert [reservation["code"] for reservation in record["reservations"]] == ["raw", "quick"]
    assert "does not go through contenox" in result.stderr
    assert (record["load_ms"]["count"], record["cell"]["facts"]["quantization"]["text"]) == (1, "Q8_0")


@pytest.mark.long
def test_a_small_window_fails_clamp_and_a_tighter_budget_lowers_the_tier(embedded, shallow_model, certify):
    url = embedded(1536, model=shallow_model)
    ladder = {"tiers": [512, 1536, 4096]}

    loose = certify(url, policy=ladder)
    # Well clear of both tiers' times, since fresh turns have to agree with the stored ones.
    budget = statistics.geometric_mean(loose.tier(tier)["cold"]["first_output_ms"]["p95"] for tier in (512, 1536))
    tight = certify(url, policy=ladder | {"cold.first_output_ms": budget})

    assert (loose.record["provisional_context"], loose.tier(4096)["failed_gates"]) == (1536, ["clamp"])
    assert (tight.record["provisional_context"], tight.tier(1536)["failed_gates"]) == (512, ["first_output"])


@pytest.mark.long
def test_prompt_caching_switched_off_fails_warm_state_and_leaves_cold_standing(embedded, shallow_model, certify):
    result = certify(embedded(512, "--no-cache-prompt", model=shallow_model), "--tiers", "512")

    assert result.tier(512)["failed_gates"] == ["warm_state"]
    assert (result.record["cold_context"], result.record["warm_context"]) == (512, 0)


@pytest.mark.long
def test_a_model_converted_without_the_reordering_fails_quality(embedded, certify, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "interleave_heads", lambda weight, heads: weight)
    convert.convert(download(), tmp_path / "broken.gguf")

    result = certify(embedded(512, model=tmp_path / "broken.gguf"), "--tiers", "512", policy={"quality.floor": 0.5})

    assert (result.status, result.tier(512)["failed_gates"]) == (1, ["quality"])
    assert "check the model's conversion and chat template" in result.record["summary"]
