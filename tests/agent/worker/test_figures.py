"""A turn's times and counts, from streamed answers on a clock that the test sets."""

import pytest

from ctxcert.tiers import thought
from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.ollama import OllamaStream
from ctxcert_agent.wire.reply import Output
from ctxcert_agent.worker.figures import seen_answer, wire_figures
from tests.agent.wire.frames import delta, finish, read
from tests.support.misleading_streams import LOADING_BANNER


def sample_of(reply):
    answer = seen_answer(reply.outputs, 0, reply)
    sample = pb.Sample(first_output_ms=answer.first_output_ms, first_answer_ms=answer.first_answer_ms)
    sample.MergeFrom(wire_figures(reply, stable_tokens=0, load_ms=None))
    return sample


def test_a_role_frame_and_a_comment_do_not_stop_the_clock():
    reply = read(
        (5, delta(role="assistant", content="")), (400, b": ping\n\n"), (800, delta(content="ok")), (801, finish())
    )

    assert sample_of(reply).first_output_ms == 800


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_first_output_and_first_answer_are_separate_figures(key):
    sample = sample_of(read((300, delta(**{key: "hmm"})), (4000, delta(content="42")), (4001, finish())))

    assert (sample.first_output_ms, sample.first_answer_ms, sample.ended_while_thinking) == (300, 4000, False)


@pytest.mark.parametrize("fields", [{"reasoning": "hmm"}, {"content": "<think>hmm 1234"}])
def test_a_turn_that_ends_in_mid_thought_has_no_answer_time(fields):
    sample = sample_of(read((300, delta(**fields)), (400, finish("length"))))

    assert (sample.first_output_ms, sample.HasField("first_answer_ms"), sample.ended_while_thinking) == (
        300,
        False,
        True,
    )


def test_chunks_are_not_tokens():
    chunks = [(100 + 60 * index, delta(content="abc")) for index in range(1, 21)]

    sample = sample_of(read((100, delta(content="a")), *chunks, (1301, finish(prompt_tokens=9, completion_tokens=61))))

    assert sample.decode_ms_per_token == pytest.approx(20)


def test_a_reply_in_one_chunk_has_no_decode_figure():
    sample = sample_of(read((100, delta(content="a" * 61)), (101, finish(prompt_tokens=9, completion_tokens=61))))

    assert not sample.HasField("decode_ms_per_token")


def test_a_burst_is_no_faster_than_the_backends_own_clock():
    timings = finish() | {"timings": {"predicted_n": 20, "predicted_ms": 1000}}

    sample = sample_of(read(*[(1000 + index / 10, delta(content="a")) for index in range(20)], (1003, timings)))

    assert sample.decode_ms_per_token == 50


def test_counters_mean_the_same_on_llama_server_and_ollama():
    timings = finish() | {"timings": {"prompt_n": 40, "cache_n": 8000}}
    done = b'{"done": true, "prompt_eval_count": 8040, "prompt_eval_cached_count": 8000}\n'

    for sample in map(sample_of, (read((1, timings)), read((1, done), stream_type=OllamaStream))):
        assert (sample.prompt_tokens, sample.reused_tokens, sample.prefilled_tokens) == (8040, 8000, 40)


def test_output_of_a_chains_earlier_call_is_not_the_answer():
    reply = read((2000, delta(content="42")), (2001, finish()))

    answer = seen_answer([Output(1.0, "routing"), Output(2.5, "42")], 0, reply)

    assert (answer.text, answer.first_output_ms) == ("42", 2500)


def test_prefill_leaves_out_the_load_and_gives_way_to_the_backends_own_time():
    untimed = read((900, delta(content="a")), (901, finish()))
    timed = read((900, delta(content="a")), (901, finish() | {"timings": {"prompt_ms": 50}}))

    assert wire_figures(untimed, stable_tokens=0, load_ms=600).prefill_ms == 300
    assert wire_figures(timed, stable_tokens=0, load_ms=600).prefill_ms == 50


def streamed(texts, from_ms, every_ms, key="content"):
    return [(from_ms + every_ms * index, delta(**{key: text})) for index, text in enumerate(texts)]


@pytest.mark.parametrize("token", ["word", "."])
@pytest.mark.parametrize("key", ["content", "reasoning_content"])
@pytest.mark.parametrize("filler", [[" "], ["\n"] * 9, [".", "…"], ["\u200b", "\ufeff", "\0"], ["⠋"], LOADING_BANNER])
def test_filler_is_in_no_figure(filler, key, token):
    frames = streamed(filler, 5, 100, key) + streamed([token] * 11, 4000, 20)

    sample = sample_of(read(*frames, (4201, finish("length", completion_tokens=11))))

    figures = (sample.first_output_ms, sample.prefill_ms, sample.decode_ms, sample.decode_ms_per_token)
    assert figures == pytest.approx((4000, 4000, 200, 20))
    assert not thought(sample)


def test_filler_does_not_hide_that_the_answer_came_in_one_piece():
    sample = sample_of(
        read((5, delta(content=" ")), (900, delta(content="a" * 61)), (901, finish(completion_tokens=61)))
    )

    assert not sample.HasField("decode_ms_per_token")


def test_a_turn_that_was_cancelled_during_filler_has_no_first_output():
    reply = read(*streamed(LOADING_BANNER[:4], 5, 100, "reasoning_content"))

    assert not sample_of(reply).HasField("first_output_ms")
    assert seen_answer(reply.outputs, 0, None).first_output_ms is None


def test_a_banner_that_the_caller_shows_late_is_not_the_answer():
    reply = read(*streamed(LOADING_BANNER, 5, 1, "reasoning_content"), (20, delta(content="1234")), (21, finish()))
    shown = [Output(0.015, "".join(LOADING_BANNER[:2])), Output(0.5, "".join(LOADING_BANNER[2:]) + "1234")]

    answer = seen_answer(shown, 0, reply)

    assert (answer.text.strip(), answer.first_output_ms) == ("1234", 500)


@pytest.mark.parametrize(
    ("opening", "first_output_ms"), [("\n", 120), ("```", 100), ("-", 100), ('"', 100), ("答", 100)]
)
def test_an_answers_own_opening_leaves_the_time_per_token_right(opening, first_output_ms):
    sample = sample_of(read(*streamed([opening] + ["a"] * 10, 100, 20), (301, finish(completion_tokens=11))))

    assert (sample.first_output_ms, sample.decode_ms_per_token) == pytest.approx((first_output_ms, 20))


@pytest.mark.parametrize(
    ("fields", "reasoned"),
    [({"reasoning": "hmm", "content": "42"}, True), ({"content": "hmm</think>42"}, True), ({"content": "42"}, False)],
)
def test_reasoning_shows_even_if_one_read_brought_the_answer_too(fields, reasoned):
    assert thought(sample_of(read((300, delta(**fields)), (301, finish())))) == reasoned
