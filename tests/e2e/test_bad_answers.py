"""Backends whose answers go bad at depth, or after a cache hit, or come from another model."""

import contextlib
import random
import re

import pytest

from tests.support.command import WITH_QUALITY
from tests.support.explanations import explanation
from tests.support.scripted import Scripted

TWO_TIERS = {"tiers": [512, 1024], "output_tokens": 48, "suffix_tokens": 48}


def is_deep(turn):
    return len(turn.prompt) > 600


class Faulty(Scripted):
    """Says what `instead` gives for a turn, unless that is None."""

    def __init__(self, instead, **script):
        super().__init__(decode_ms=0.2, **script)
        self.instead = instead

    def answer(self, turn, system):
        text = self.instead(turn)
        return super().answer(turn, system) if text is None else self.tokenize(text)


@pytest.fixture
def faulty():
    with contextlib.ExitStack() as stack:

        def start(instead):
            server = Faulty(instead)
            stack.callback(server.die)
            return server

        yield start


def loops_at_depth(turn):
    if is_deep(turn) and turn.is_timed:
        return explanation(turn.messages[-1]["content"], 3) + " of the" * 99
    return None


def answers_the_first_question_at_depth(turn):
    return explanation(turn.messages[1]["content"], 99) if is_deep(turn) and turn.is_timed else None


def rubbish_after_a_cache_hit(turn):
    rng = random.Random(turn.number)
    return " ".join("".join(rng.choices("bcdfgqxz", k=7)) for _ in range(99)) if turn.reused > 100 else None


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (loops_at_depth, "fell into a loop on a word or a phrase"),
        (answers_the_first_question_at_depth, "later turns of a conversation were about the question of an earlier"),
    ],
)
def test_long_answers_that_go_bad_at_depth_fail_quality_there(faulty, certify, fault, words):
    result = certify(faulty(fault).url, policy=TWO_TIERS | WITH_QUALITY)

    assert (result.record["provisional_context"], result.tier(1024)["failed_gates"]) == (512, ["quality"])
    assert words in result.record["summary"]


def test_rubbish_after_a_cache_hit_blames_the_cache(faulty, certify):
    summary = certify(faulty(rubbish_after_a_cache_hit).url, policy=WITH_QUALITY).record["summary"]

    assert "the backend's prompt cache is at fault" in summary
    assert not re.search("KV precision|conversion", summary)


@pytest.mark.parametrize("dialect", ["openai", pytest.param("ollama", marks=pytest.mark.long)])
@pytest.mark.long
def test_another_model_at_depth_fails_fallback_and_an_alias_does_not(scripted, certify, dialect):
    backend = scripted(
        dialect=dialect,
        prefill_ms_per_token=0.5,
        names_model=lambda turn: "spare" if is_deep(turn) else "/models/real.gguf",
    )

    result = certify(backend.url, policy={"tiers": [512, 1024]})

    assert (result.record["cold_context"], result.tier(1024)["failed_gates"]) == (512, ["fallback"])
    assert "answered by the model spare, and not by scripted" in result.record["summary"]


class Drafting(Scripted):
    """Takes 1 ms a token for an answer that it has given before, and 60 ms for a new one."""

    def answer(self, turn, system):
        tokens = super().answer(turn, system)
        self.script.decode_ms = 1 if tokens in self.given or not turn.is_timed else self.new_ms
        self.given.append(tokens)
        return tokens


@pytest.mark.long
def test_a_drafter_that_remembers_an_earlier_ladder_fails_decode(certify):
    backend = Drafting()
    backend.given = []
    try:
        backend.new_ms = 1
        assert certify(backend.url).record["provisional_context"] == 1024
        backend.new_ms = 60
        result = certify(backend.url, "--fresh", policy={"decode_ms_per_token": 30})
    finally:
        backend.die()

    assert (result.record["provisional_context"], result.tier()["failed_gates"]) == (0, ["decode"])
