"""A run as a whole: its window, its numbering, its set-up errors, and what may leave the host."""

import json
import re

import pytest

from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.v1 import sample_pb2 as pb
from tests.agent.worker.runs import TIER, on_timed_turns, run_of, step
from tests.support.scripted import Handler

KEY = "sk-hunter2hunter2"
SECRET_CODE = "def trade_secret_algorithm(customers):"
SECRET_INSTRUCTION = "You are the assistant of the confidential Project Nightjar."


async def test_samples_are_numbered_within_their_run(scripted, work):
    outcome = await work(scripted(), run_of(step("load"), step("warm", 2)))

    assert outcome.each("index") == [0, 1, 2, 3]
    assert set(outcome.each("run_id")) == {"run-1"}


@pytest.mark.parametrize(
    ("window", "error_kind"), [(TIER - RESERVE_TOKENS, None), (TIER - RESERVE_TOKENS - 1, pb.ERROR_KIND_OVERFLOW)]
)
async def test_only_a_small_shortfall_of_the_window_is_allowed_for(scripted, work, window, error_kind):
    outcome = await work(scripted(window=window), run_of(step("cold")))

    assert (outcome.error and outcome.error.kind) == error_kind


async def test_a_short_context_run_does_not_fill_its_tier(scripted, work):
    run = run_of(step("probe", probe_kinds=[pb.PROBE_KIND_LOOKUP]), short_context=True)

    [sample] = (await work(scripted(), run)).samples

    assert (sample.short_context, sample.tier_tokens) == (True, TIER)
    assert 450 < sample.prompt_tokens <= 512


async def test_a_backend_that_stays_busy_gets_no_turn(scripted, work):
    backend = scripted(busy=True)

    outcome = await work(backend, run_of(step("load"), untimed_limit_ms=1))

    assert (outcome.error.kind, outcome.samples, backend.turns) == (pb.ERROR_KIND_BUSY, [], [])


@pytest.mark.parametrize("setting", ["api_key_file", "chain", "context_dir"])
async def test_a_file_that_is_gone_is_a_set_up_error(scripted, work, tmp_path, setting):
    outcome = await work(scripted(), run_of(step("load")), **{setting: tmp_path / "gone"})

    assert (outcome.error.kind, outcome.samples) == (pb.ERROR_KIND_SETUP, [])
    assert "gone" in outcome.error.message


@pytest.mark.parametrize("secret", [KEY, SECRET_CODE, SECRET_INSTRUCTION])
async def test_no_error_repeats_the_key_or_the_operators_text(scripted, work, tmp_path, monkeypatch, secret):
    (tmp_path / "key").write_text(KEY)
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "secret.py").write_text(SECRET_CODE)
    task = {"handler": "chat_completion", "system_instruction": SECRET_INSTRUCTION}
    (tmp_path / "chain.json").write_text(json.dumps({"tasks": [task]}))
    private = {"api_key_file": tmp_path / "key", "context_dir": tmp_path / "code", "chain": tmp_path / "chain.json"}
    monkeypatch.setitem(Handler.REFUSALS, "quote", ({"error": {"message": f"cannot read {secret}"}}, 500))

    outcome = await work(scripted(api_key=KEY, on_turn=on_timed_turns("quote")), run_of(step("cold")), **private)

    [sample] = outcome.samples
    for error in (sample.error, outcome.error):
        assert re.fullmatch(r"the backend said: cannot read ?\[redacted\]( \(HTTP 500\))?", error.message)
