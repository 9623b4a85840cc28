"""Stored token counts: when they are trusted, and what checking them costs."""

import json

import pytest

from ctxcert.facts import declare
from ctxcert.v1 import sample_pb2 as pb
from tests.agent.worker.runs import PINNED, TIER, on_timed_turns, run_of, step

DECLARED = {name: declare(name, fact.text) for name, fact in PINNED.items()}
CHANGES = [("letters_per_token", 8), ("letters_per_token", 2), ("template_tokens", 200)]


def counts_asked(backend):
    """A count may be repeated at once, from the cache, to see whether it leaves cached tokens out."""
    return len({repr(turn.messages) for turn in backend.turns if turn.cap == 1})


def assert_sized_right(outcome):
    last = outcome.samples[-1]
    assert outcome.error is None
    assert outcome.each("sent_tokens") == pytest.approx(outcome.each("prompt_tokens"), abs=8)
    assert TIER - 64 <= last.prompt_tokens + last.output_cap_tokens <= TIER
    assert not any(outcome.each("tokens_estimated"))


@pytest.fixture
def measured_once(scripted, work):
    """Starts a backend on which a count is a turn, and takes a cold turn. Gives it and that turn's nonce."""

    async def start(facts=None, **script):
        backend = scripted(dialect="openai", window=TIER, **script)
        [cold] = (await work(backend, run_of(step("cold")), dialect="openai", facts=facts)).samples
        backend.turns.clear()
        return backend, cold.nonce

    return start


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dialect", ["llama-server", "vllm", "ollama", "openai"])
async def test_another_tokenizer_or_template_is_counted_anew(scripted, work, dialect, change):
    backend = scripted(dialect=dialect, window=TIER)
    await work(backend, run_of(step("cold")), dialect=dialect, facts=DECLARED)
    setattr(backend.script, *change)

    assert_sized_right(await work(backend, run_of(step("cold")), dialect=dialect, facts=DECLARED))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("document", [0, 1], ids=["all counts stored", "some counts new"])
async def test_a_change_before_a_warm_run_leaves_no_wrong_sample(measured_once, work, change, document):
    backend, nonce = await measured_once()
    setattr(backend.script, *change)

    outcome = await work(backend, run_of(step("warm", 2, document=document), nonce=nonce), dialect="openai")

    assert outcome.kinds == ["prime", "warm", "warm"]
    assert outcome.each("index") == [0, 1, 2]
    assert_sized_right(outcome)


@pytest.mark.long
async def test_a_run_through_contenox_is_taken_again_too(scripted, work, stand_in):
    backend = scripted(dialect="openai", window=TIER)
    [cold] = (await work(backend, run_of(step("cold")), dialect="openai", contenox=stand_in)).samples
    backend.script.letters_per_token = 8

    outcome = await work(backend, run_of(step("warm"), nonce=cold.nonce), dialect="openai", contenox=stand_in)

    assert outcome.kinds == ["prime", "warm"]
    assert_sized_right(outcome)


async def test_a_warm_run_on_an_unchanged_backend_keeps_its_cache(measured_once, work):
    backend, nonce = await measured_once()

    outcome = await work(backend, run_of(step("warm"), step("history"), nonce=nonce), dialect="openai")

    assert counts_asked(backend) == 0
    assert outcome.samples[0].reused_tokens >= outcome.samples[0].stable_tokens


@pytest.mark.parametrize(("facts", "canaries"), [(PINNED, 0), (DECLARED, 2), (None, 2)])
async def test_a_cold_run_pays_only_for_the_canaries_and_a_pinned_cell_nothing(measured_once, work, facts, canaries):
    backend, nonce = await measured_once(facts)

    await work(backend, run_of(step("load"), step("cold"), nonce=nonce), dialect="openai", facts=facts)

    assert counts_asked(backend) == canaries


async def test_input_that_is_really_dropped_is_reported(measured_once, work):
    backend, nonce = await measured_once()
    backend.script.cuts_to = 600

    outcome = await work(backend, run_of(step("warm"), nonce=nonce), dialect="openai")

    assert outcome.each("prompt_tokens") == [600, 600]
    assert min(outcome.each("sent_tokens")) > 900
    assert [turn.cap == 1 for turn in backend.turns[:3]] == [False, False, True]
    assert counts_asked(backend) == 2


@pytest.mark.parametrize("on_turn", [on_timed_turns("overflow"), lambda turn: "overflow"])
async def test_a_real_overflow_is_reported_even_if_the_canaries_fail(measured_once, work, on_turn):
    backend, nonce = await measured_once()
    backend.script.on_turn = on_turn

    outcome = await work(backend, run_of(step("warm"), nonce=nonce), dialect="openai")

    assert outcome.error.kind == outcome.samples[-1].error.kind == pb.ERROR_KIND_OVERFLOW


@pytest.mark.parametrize("facts", [PINNED, None])
async def test_a_backend_that_gave_no_counts_is_asked_again(measured_once, work, facts):
    backend, nonce = await measured_once(facts, usage="none", letters_per_token=6)
    backend.script.usage = "full"

    assert_sized_right(await work(backend, run_of(step("warm"), nonce=nonce), dialect="openai", facts=facts))


async def test_a_file_of_release_0_2_0_gives_its_counts_and_not_its_lack_of_them(measured_once, work, tmp_path):
    backend, _ = await measured_once(PINNED)
    [path] = (tmp_path / "cache").glob("counts-cell*.jsonl")
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    for entry in entries[:3]:
        entry[1] = ""
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    assert_sized_right(await work(backend, run_of(step("cold")), dialect="openai", facts=PINNED))
    assert counts_asked(backend) == 3
