"""Long conversations: they fill the tier, and lose nothing unless the backend drops it."""

import pytest

from ctxcert.tiers import tolerance_tokens
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Workload
from tests.agent.worker.runs import run_of, step
from tests.support.miscounting import keep_last, resize_answers, rewriting, unchanged

TIER = 10240
TURNS = 80


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


def conversation(suffix_tokens=48, tier_tokens=TIER, turns=TURNS):
    workload = Workload(output_tokens=16, suffix_tokens=suffix_tokens, history_turns=turns, seed=1)
    return run_of(step("history"), tier_tokens=tier_tokens, workload=workload)


def assert_sound(outcome):
    last = outcome.samples[-1]
    assert outcome.error is None
    assert last.history_turn == TURNS
    assert TIER - 64 <= last.prompt_tokens + last.output_cap_tokens <= TIER
    assert max(abs(sample.sent_tokens - sample.prompt_tokens) for sample in outcome.samples) <= 16


@pytest.mark.parametrize("dialect", ["llama-server", "ollama", *map(long, ["vllm", "openai", "modeld"])])
@pytest.mark.long
async def test_a_suffix_that_cannot_be_as_small_as_asked_is_planned_for(scripted, work, dialect):
    outcome = await work(scripted(dialect=dialect, window=TIER), conversation(suffix_tokens=32), dialect=dialect)

    assert_sound(outcome)
    assert min(outcome.each("new_tokens")[1:]) > 32


@pytest.mark.parametrize("error_tokens", [-4, 0, 4])
@pytest.mark.long
async def test_small_errors_neither_add_up_nor_fall_on_the_last_turn(work, error_tokens):
    with rewriting(resize_answers(error_tokens), window=TIER, decode_ms=0) as backend:
        outcome = await work(backend, conversation())

    assert_sound(outcome)
    assert outcome.samples[-1].new_tokens < 300


@pytest.mark.parametrize("script", [{"stop_after": 2}, {"thinks_for": 8}, {"thinks_for": 99}])
@pytest.mark.long
async def test_short_answers_and_reasoning_still_fill_the_tier(work, script):
    with rewriting(unchanged, window=TIER, decode_ms=0, **script) as backend:
        assert_sound(await work(backend, conversation()))


@pytest.mark.parametrize(
    ("rewrite", "script"),
    [
        (keep_last(70), {}),
        (keep_last(70), {"thinks_for": 8}),
        (resize_answers(-16), {}),
        (unchanged, {"cuts_to": TIER - 500}),
    ],
)
@pytest.mark.long
async def test_input_that_goes_a_little_at_a_time_still_shows_as_dropped(work, rewrite, script):
    with rewriting(rewrite, window=TIER, decode_ms=0, **script) as backend:
        last = (await work(backend, conversation())).samples[-1]

    assert last.sent_tokens - last.prompt_tokens > 3 * tolerance_tokens(TIER)


async def test_a_conversation_that_cannot_fit_is_a_set_up_error_and_no_overflow(scripted, work):
    backend = scripted(letters_per_token=1)

    outcome = await work(backend, conversation(suffix_tokens=32, tier_tokens=3840, turns=40))

    assert (outcome.error.kind, backend.turns) == (pb.ERROR_KIND_SETUP, [])
    assert "lower history_turns" in outcome.error.message
