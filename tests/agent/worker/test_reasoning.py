"""Whether an answer without any tag is reasoning that the template opened."""

import contextlib

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.registry import connect
from ctxcert_agent.target import Target
from ctxcert_agent.worker.reasoning import ReasoningDetector
from tests.agent.wire.frames import delta, finish, read
from tests.support.misleading_streams import OpensThink, Rambling

CUT_OFF = read((1, delta(content="It may be 1234, but")), (2, finish("length")))
STOPPED = read((1, delta(content="1234")), (2, finish()))
CLOSED = read((1, delta(content="Hmm.</think>1234")), (2, finish()))
SEPARATED = read((1, delta(reasoning="Hmm.", content="1234")), (2, finish()))


async def findings(server, *replies, kind=pb.TURN_KIND_PROBE):
    """Return what one run concludes about each of these replies in turn, and stop the server."""
    with contextlib.ExitStack() as stack:
        stack.callback(server.die)
        async with connect(Target(server.url, server.script.dialect, "scripted")) as backend:
            detector = ReasoningDetector(backend)
            return [await detector.is_unmarked_thought(reply, kind, 60_000) for reply in replies]


@pytest.mark.parametrize(("dialect", "trials"), [("llama-server", 0), ("vllm", 1), ("ollama", 1), ("openai", 1)])
async def test_a_thought_that_was_cut_off_is_found_with_at_most_one_trial(dialect, trials):
    server = OpensThink(dialect=dialect, thought_tokens=20)

    assert await findings(server, CUT_OFF, CUT_OFF) == [True, True]
    assert len(server.turns) == trials


@pytest.mark.parametrize(("dialect", "trials"), [("llama-server", 0), ("vllm", 1), ("ollama", 0), ("openai", 1)])
async def test_an_ordinary_answer_that_was_cut_off_is_no_thought(dialect, trials):
    server = Rambling(dialect=dialect)

    assert await findings(server, CUT_OFF, CUT_OFF, STOPPED) == [False, False, False]
    assert len(server.turns) == trials


@pytest.mark.parametrize("kind", [pb.TURN_KIND_WARM, pb.TURN_KIND_EDIT])
async def test_no_trial_empties_the_cache_between_turns_that_test_it(kind):
    server = OpensThink(dialect="openai", thought_tokens=20)

    await findings(server, CUT_OFF, kind=kind)

    assert server.turns == []


async def test_a_turn_that_closes_a_thought_shows_what_the_later_ones_are():
    server = Rambling(dialect="openai")

    assert await findings(server, CLOSED, CUT_OFF, STOPPED) == [False, True, True]
    assert server.turns == []


async def test_a_tag_in_an_answer_does_not_overrule_the_rendered_template():
    assert await findings(Rambling(), CLOSED, CUT_OFF, STOPPED) == [False, False, False]


async def test_text_is_the_answer_on_a_server_that_separates_the_reasoning():
    assert await findings(OpensThink(thought_tokens=1), STOPPED, SEPARATED, CUT_OFF) == [False, False, False]


async def test_a_trial_is_repeated_with_a_smaller_cap_if_the_server_refuses_it():
    server = OpensThink(
        dialect="openai", thought_tokens=20, on_turn=lambda turn: "overflow" if turn.cap > 500 else None
    )

    assert await findings(server, CUT_OFF) == [True]


async def test_vllms_rendered_prompt_makes_a_trial_unnecessary():
    server = OpensThink(dialect="vllm", thought_tokens=20, detokenizes=True)

    assert await findings(server, CUT_OFF) == [True]
    assert server.turns == []
