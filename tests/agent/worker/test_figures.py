"""A turn's times and counts, from streamed answers on a clock that the test sets."""

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.ollama import OllamaStream
from ctxcert_agent.wire.reply import Output
from ctxcert_agent.worker.figures import seen_answer, wire_figures
from tests.agent.wire.frames import delta, finish, read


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


@pytest.mark.parametrize("thought", [{"reasoning": "hmm"}, {"content": "<think>hmm 1234"}])
def test_a_turn_that_ends_in_mid_thought_has_no_answer_time(thought):
    sample = sample_of(read((300, delta(**thought)), (400, finish("length"))))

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
