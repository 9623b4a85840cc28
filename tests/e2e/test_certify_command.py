"""What the command prints, what it refuses, and what it remembers."""

import fcntl
import re

import pytest

from tests.support.command import DECLARED, ctxcert


def test_the_last_line_says_what_passed_and_what_stopped_the_next_tier(scripted, certify):
    result = certify(scripted(window=1024).url, "--tiers", "1k,2k,4k", json=False, real_process=True)

    verdict = result.stdout.splitlines()[-1]
    assert verdict.startswith(
        "Provisional, not certified: 1k tokens (profile test, one user). "
        "2k failed: the server's context window is too small (gate clamp). "
        "The tier needs a window of 2048 tokens but the backend gives 1024; raise --ctx-size or lower --parallel. "
        "Scope: stable-context workload, one user, 16 output tokens, no contenox caller"
    )
    for words in ("pass, screened", "fail: clamp", "not run", "--level full", "--fact NAME=VALUE"):
        assert words in result.stdout
    assert " left)" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr


def test_another_programs_text_cannot_steer_the_terminal(scripted, certify):
    result = certify(scripted(models=("\x1b[2J[bold]x",), window=512).url, json=False)

    assert "?[2J[bold]x" in result.stderr


@pytest.mark.long
def test_new_budgets_are_judged_on_stored_samples(scripted, certify):
    backend = scripted(decode_ms=20)
    first = certify(backend.url).record
    turns = len(backend.turns)

    looser = certify(backend.url, policy={"decode_ms_per_token": 3000}).record
    assert (looser["provisional_context"], len(backend.turns)) == (1024, turns + 4)  # a load, one cold and two warm
    assert (looser["sequence"], looser["expires_at"]) == (first["sequence"] + 1, first["expires_at"])

    tighter = certify(backend.url, policy={"decode_ms_per_token": 5}).record
    assert tighter["provisional_context"] == 0
    assert set(first["provenance"]["sample_ids"]) < set(tighter["provenance"]["sample_ids"])


def test_a_cancelled_turn_is_measured_again_under_a_looser_budget(scripted, certify):
    backend = scripted(on_turn=lambda turn: 0.5 if turn.is_timed and turn.reused < 100 else None)

    assert certify(backend.url, policy={"cold.first_output_ms": 50}).record["cold_context"] == 0
    cold = certify(backend.url).tier()["cold"]

    assert (cold["hits"], cold["misses"], cold["first_output_ms"]["count"]) == (1, 0, 1)
    assert cold["first_output_ms"]["p95"] >= 500


@pytest.mark.parametrize("change", ["build", "workload", "route"])
@pytest.mark.long
def test_samples_are_not_shared_across_cells_workloads_or_routes(scripted, certify, stand_in, change):
    backend = scripted()
    first = certify(backend.url).record
    backend.script.build = "b2" if change == "build" else "b1"

    route = ["--contenox", stand_in] if change == "route" else []
    policy = {"output_tokens": 32} if change == "workload" else None
    second = certify(backend.url, *route, policy=policy).record

    assert not set(first["provenance"]["sample_ids"]) & set(second["provenance"]["sample_ids"])


def test_samples_are_not_reused_where_no_change_of_the_window_could_be_seen(scripted, certify):
    backend = scripted(dialect="ollama", window=512)
    assert certify(backend.url).tier()["failed_gates"][0] == "clamp"
    backend.script.window = 1024
    backend.script.prefill_ms_per_token = 0.5

    assert certify(backend.url).record["provisional_context"] == 1024


def test_a_declared_fact_fills_a_gap_but_never_overrules_a_reading(scripted, certify):
    result = certify(scripted(window=512).url, *DECLARED, "--fact", "window_tokens=32k")

    facts = result.record["cell"]["facts"]
    assert facts["kv_precision"] == {"text": "f16", "source": "FACT_SOURCE_OPERATOR"}
    assert facts["window_tokens"] == {"number": 512, "source": "FACT_SOURCE_BACKEND"}
    assert "window_tokens was declared as 32768 but reads 512" in result.stderr


def test_this_hosts_hardware_is_not_lent_to_a_backend_that_may_be_elsewhere(scripted, certify):
    cell = certify(scripted(window=512).url).record["cell"]

    assert {"accelerator_model", "memory_bytes", "device_kind"} <= set(cell["unknown_facts"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tiers", "4k,lots"], "'lots' is not a token count"),
        (["--tiers", "4k,4096"], "4k is listed twice"),
        (["--tiers", "4,8"], "4k is 4096"),
        (["--require", "8k"], "above the top of the ladder"),
        (["--profile", "interactiv"], "there are: interactive"),
        (["--fact", "memory_bandwith_gb_s=3"], "the nearest is 'memory_bandwidth_gb_s'"),
        (["--fact", "memory_bytes=-1"], "whole number above 0"),
        (["--fact", "contenox_version=v9"], "not a fact that can be declared"),
        (["--contenox", "/nonexistent"], "not a program"),
        (["--demo"], "--demo and --url cannot be used together"),
        (["--url", "ftp://127.0.0.1"], "not a backend's address"),
        (["--url", "http://me:hunter2@127.0.0.1"], "must not hold credentials"),
        (["--model", "scriptd"], "has no model 'scriptd'. To choose one, run:"),
        (["--state-dir", "/dev/null/state"], "cannot use the state directory"),
    ],
)
def test_wrong_usage_is_named(scripted, certify, arguments, message):
    result = certify(scripted().url, *arguments)

    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr


def test_without_contenox_the_raw_route_has_to_be_asked_for(scripted, tmp_path):
    result = ctxcert("certify", "--url", scripted().url, "--state-dir", tmp_path, env={"PATH": str(tmp_path)})

    assert result.status == 3
    assert "contenox is not on PATH" in result.stderr


def test_two_certifications_do_not_share_a_state_directory(scripted, certify, tmp_path):
    (tmp_path / "state").mkdir()
    with (tmp_path / "state" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = certify(scripted().url)

    assert result.status == 3
    assert "another ctxcert is using" in result.stderr


@pytest.mark.long
def test_the_waits_follow_the_confirmed_tier_and_a_failure_in_them_leaves_the_verdict(scripted, certify):
    def is_largest_new_text(turn):
        return turn.cap == 8 and len(turn.prompt) - turn.reused > 1000

    backend = scripted(on_turn=lambda turn: "html" if is_largest_new_text(turn) else None)

    result = certify(backend.url, "--level", "full", "--tiers", "2k", "--pause", "1s", json=False)

    assert result.status == 0
    assert "Timing waits at 2k: a turn after a pause of 1 s" in result.stderr
    assert re.search(r"^First output at 2k, by new tokens: 0 in [\d.]+ m?s, 256 in [\d.]+ m?s\.$", result.stdout, re.M)
    assert re.search(r"^After a pause of 1 s, first output took .* and the cache was kept\.$", result.stdout, re.M)
    assert "First output by new text is incomplete: " in result.stdout
    assert ": 2k tokens (profile test, one user)." in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["6m"], "needs --level full"), (["2h", "--level", "full"], "at most 60m"), (["360"], "write it as 90s")],
)
def test_a_pause_that_cannot_be_taken_is_refused(certify, arguments, words):
    result = certify(None, "--pause", *arguments)

    assert result.status == 2
    assert words in result.stderr
