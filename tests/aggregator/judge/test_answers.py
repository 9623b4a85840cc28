"""The checks of long answers, from their text through the real counts to the verdict of a whole ladder."""

import itertools
import random

import pytest

from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.sample_pb2 import ENDING_STOP
from ctxcert_agent.workload.answers import count_answer
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.climb.plan import next_run
from ctxcert_aggregator.judge.evidence import FAIL, Evidence, PastRun
from ctxcert_aggregator.judge.turn_kinds import COLD, HISTORY, SMALL, TIMED, WARM
from tests.support.explanations import explanation
from tests.support.simulator import Model, agentic, carry_out, judge, known_cell

QUESTION = (
    "def load_user_rows(data):\n    return sum(data)\n\nExplain every function from load_user_rows on, in detail."
)
SHALLOW = 4096
DEEP = 8192


def counted(text):
    pieces = [text[start : start + 4] for start in range(0, len(text), 4)][:256]
    return count_answer(QUESTION, pieces, len(pieces))


SOUND_TEXT = explanation(QUESTION, 400)
SOUND = counted(SOUND_TEXT)
SENTENCE = "The function then adds up all of the rows that it was given, and returns the sum to its caller. "
PHRASE_LOOP = counted(SOUND_TEXT[:40] + " of the list" * 99)
RUBBISH = counted(" ".join("".join(random.Random(seed).choices("bcdfgqxz", k=6)) for seed in range(200)))
EARLIER = counted(SOUND_TEXT.replace("load_user_rows", "pack_term_area"))


def certify(answer_to, level=LEVEL_QUICK, quality=True):
    """Return the record of a ladder of two tiers, on which `answer_to(sample)` gives each timed turn's answer."""
    rng = random.Random(0)
    evidence = Evidence(known_cell(), agentic(tiers=2, quality=quality), level, [])
    while run := next_run(evidence, climb_ladder(evidence)):
        run.id = str(len(evidence.runs))
        assert len(evidence.runs) < 200, "the ladder does not end"
        samples = list(carry_out(run, Model(), rng))
        for sample in samples:
            if sample.kind in (*TIMED, SMALL):
                sample.answer.CopyFrom(answer_to(sample))
        runs = [*evidence.runs, PastRun(run)]
        evidence = Evidence(evidence.cell, evidence.profile, level, [*evidence.samples, *samples], runs)
    return judge(evidence)


def at_depth(answer, kinds=TIMED):
    return lambda sample: answer if sample.tier_tokens == DEEP and sample.kind in kinds else SOUND


def failure(record):
    """Return the sentence with which the deep tier failed `quality`, after the shallow one passed."""
    assert max(record.provisional_context, record.certified_context) == SHALLOW
    [gate] = [gate for gate in record.tiers[1].gates if gate.verdict == FAIL]
    assert gate.gate == "quality"
    return gate.sentence


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("!" * 2000, "loop on a word or a phrase"),
        (SOUND_TEXT[:40] + "的的" * 999, "loop on a word or a phrase"),
        (SOUND_TEXT[:850] + " the" * 99, "loop on a word or a phrase"),
        (SOUND_TEXT[:40] + "\n" * 999, "loop on a word or a phrase"),
        ("<think>" + " wait, no," * 199, "loop on a word or a phrase"),
        (SOUND_TEXT[:200] + SENTENCE * 20, "loop on a sentence"),
        ("".join(random.Random(0).choices("#$%&*+/=@^~0123", k=999)), "empty or nonsense"),
        ("", "empty or nonsense"),
        (SOUND_TEXT.replace("load_user_rows", "pack_term_area"), "the question of an earlier turn"),
        (SOUND_TEXT.replace("load_user_rows", "Paris"), "named none of the functions"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_answers_that_go_bad_at_depth_fail_there(text, words):
    answer = counted(text)

    sentence = failure(certify(at_depth(answer)))

    assert words in sentence
    assert "prompt cache is at fault" not in sentence


@pytest.mark.parametrize(("kind", "words"), [(COLD, "cold turns"), (HISTORY, "later turns of a conversation")])
def test_a_fault_of_one_kind_of_turn_is_not_hidden_by_the_others(kind, words):
    assert words in failure(certify(at_depth(EARLIER, [kind])))


@pytest.mark.parametrize("answer", [RUBBISH, PHRASE_LOOP], ids=["rubbish", "loop"])
def test_a_fault_that_comes_only_with_a_cache_hit_is_put_down_to_the_cache(answer):
    sentence = failure(certify(at_depth(answer, [WARM, HISTORY])))

    assert "prompt cache is at fault" in sentence
    assert "KV precision" not in sentence


@pytest.mark.parametrize(("every", "certified"), [(1000, DEEP), (10, SHALLOW)])
def test_one_rubbish_answer_is_forgiven_and_one_in_ten_is_not(every, certified):
    deep_turns = []

    def answer_to(sample):
        if sample.tier_tokens != DEEP:
            return SOUND
        deep_turns.append(sample)
        return RUBBISH if len(deep_turns) % every == 2 else SOUND

    assert certify(answer_to, LEVEL_FULL).certified_context == certified


def test_small_turns_that_get_the_last_requests_answer_leave_no_tier_certified():
    record = certify(lambda sample: EARLIER if sample.kind == SMALL else SOUND, LEVEL_FULL)

    assert record.certified_context == 0
    assert "answers to small turns were about the question of an earlier turn" in record.summary


def test_a_profile_without_quality_does_not_judge_answers():
    assert certify(at_depth(RUBBISH), quality=False).provisional_context == DEEP


def test_a_short_answer_may_be_all_preamble():
    preamble = count_answer(QUESTION, ["Sure! Here is a detailed explanation of each function that you gave:"], 16)

    assert certify(lambda sample: preamble).provisional_context == DEEP


def test_the_turns_that_settle_a_doubt_use_up_no_tries_of_the_confirmation():
    numbers = itertools.count()

    def answer_to(sample):
        if (sample.tier_tokens, sample.kind) != (DEEP, WARM):
            return SOUND
        number = next(numbers)
        if number in (1, 2, 5, 8):
            sample.completion_tokens = 100
            sample.ending = ENDING_STOP
        return SOUND if number else RUBBISH

    assert certify(answer_to, LEVEL_FULL).certified_context == DEEP
