"""Reading streamed answers, on a clock that the test sets."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxcert.v1 import sample_pb2 as pb
from ctxcert_agent.backends.ollama import OllamaStream
from ctxcert_agent.backends.openai import CompletionStream
from ctxcert_agent.wire.http_stream import HttpDecoder
from ctxcert_agent.wire.reply import Output, Reply, answer_of, ms_per_token, with_thinking_marked
from ctxcert_agent.worker.figures import seen_answer, wire_figures

RECORDED = Path(__file__).parents[2] / "recordings" / "engines"


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def finish(reason="stop", **usage):
    return {"choices": [{"delta": {}, "finish_reason": reason}], "usage": usage or None}


def read(*frames, stream_type=CompletionStream, status=200):
    """Each frame is a time in ms, and an event or raw bytes."""
    stream = stream_type(Reply(0))
    stream.status = status
    for ms, frame in frames:
        stream.feed(ms / 1000, frame if isinstance(frame, bytes) else f"data: {json.dumps(frame)}\n\n".encode())
    stream.end(99)
    return stream.reply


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


def test_reasoning_left_in_the_text_is_not_the_answer():
    pieces = [Output(at, text) for at, text in enumerate(["<thi", "nk>1111</th", "ink>\n\n22", "22"])]

    marked = with_thinking_marked(pieces)

    assert (answer_of(marked), next(piece.at for piece in marked if not piece.thinking)) == ("2222", 2)


def test_chunks_are_not_tokens():
    chunks = [(100 + 60 * index, delta(content="abc")) for index in range(1, 21)]

    sample = sample_of(read((100, delta(content="a")), *chunks, (1301, finish(prompt_tokens=9, completion_tokens=61))))

    assert sample.decode_ms_per_token == pytest.approx(20)


def test_a_reply_in_one_chunk_has_no_decode_figure():
    sample = sample_of(read((100, delta(content="a" * 61)), (101, finish(prompt_tokens=9, completion_tokens=61))))

    assert not sample.HasField("decode_ms_per_token")


def test_output_that_was_held_back_does_not_look_fast():
    assert ms_per_token([Output(5.0, "a" * 99), Output(5.05, "a")], 100) == pytest.approx(50)


def test_a_burst_is_no_faster_than_the_backends_own_clock():
    timings = finish() | {"timings": {"predicted_n": 20, "predicted_ms": 1000}}

    sample = sample_of(read(*[(1000 + index / 10, delta(content="a")) for index in range(20)], (1003, timings)))

    assert sample.decode_ms_per_token == 50


@pytest.mark.parametrize(("status", "kind"), [(504, pb.ERROR_KIND_BACKEND), (503, pb.ERROR_KIND_UNREACHABLE)])
def test_a_turn_that_a_gateway_gave_up_on_counts_against_the_tier(status, kind):
    assert read((14_000, b"<html>Gateway</html>"), status=status).failure.kind == kind


def test_reasoning_whose_opening_tag_was_in_the_template_is_not_the_answer():
    assert answer_of(with_thinking_marked([Output(0, "Not 2222.</think>\n"), Output(1, "1111")])) == "1111"


def test_missing_details_leave_reuse_unknown_and_not_zero():
    reply = read((1, delta(content="a") | {"usage": None}), (2, finish(prompt_tokens=90, prompt_tokens_details=None)))

    assert (reply.failure, reply.figures.prompt_tokens, reply.figures.HasField("reused_tokens")) == (None, 90, False)


def test_counters_mean_the_same_on_llama_server_and_ollama():
    timings = finish() | {"timings": {"prompt_n": 40, "cache_n": 8000}}
    done = b'{"done": true, "prompt_eval_count": 8040, "prompt_eval_cached_count": 8000}\n'

    for sample in map(sample_of, (read((1, timings)), read((1, done), stream_type=OllamaStream))):
        assert (sample.prompt_tokens, sample.reused_tokens, sample.prefilled_tokens) == (8040, 8000, 40)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([(4, {"error": {"message": "engine died"}}), (5, b"data: [DONE]\n\n")], "engine died"),
        ([(4, {"object": "error", "message": "engine died"}), (5, finish())], "engine died"),
        ([(4, b'error: {"message": "engine died"}\n\n')], "engine died"),
        ([(4, finish("abort"))], "abort"),
        ([(4, b"data: [DONE]\n\n")], "broke off after 3"),
        ([], "broke off after 3"),
    ],
)
def test_a_stream_that_ends_badly_is_a_failure(ending, message):
    reply = read(*[(ms, delta(content="a")) for ms in range(3)], *ending)

    assert reply.failure.kind == pb.ERROR_KIND_BACKEND
    assert message in str(reply.failure)


@pytest.mark.parametrize(
    ("name", "stream_type", "status", "expected"),
    [
        ("llama-server-warm.sse", CompletionStream, 200, {"prompt_tokens": 257, "reused_tokens": 247}),
        ("llama-server-multibyte.sse", CompletionStream, 200, {"completion_tokens": 48}),
        ("llama-server-no-usage.sse", CompletionStream, 200, {"prompt_tokens": 257}),
        ("llama-server-progress.sse", CompletionStream, 200, {"ending": pb.ENDING_LENGTH}),
        ("llama-server-overflow.json", CompletionStream, 400, {"prompt_tokens": 1205}),
        ("ollama-stream.ndjson", OllamaStream, 200, {"prompt_tokens": 257, "completion_tokens": 3}),
        ("ollama-overflow.json", OllamaStream, 400, {}),
    ],
)
def test_recorded_answers(name, stream_type, status, expected):
    reply = read((1, (RECORDED / name).read_bytes()), stream_type=stream_type, status=status)

    assert {field: getattr(reply.figures, field) for field in expected} == expected
    assert (reply.failure and reply.failure.kind) == (pb.ERROR_KIND_OVERFLOW if status == 400 else None)


def _conversation():
    body = (RECORDED / "llama-server-multibyte.sse").read_bytes()
    chat = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 5\r\n\r\nnonce"
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(body[i : i + 99]), body[i : i + 99]) for i in range(0, len(body), 99))
    answer = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\n\r\n"
    listing = (b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
    return [listing, (chat, answer), (chat, answer)], answer_of(read((1, body)).outputs)


@given(st.integers(1, 700))
def test_a_kept_alive_connection_reads_the_same_however_it_is_split(size):
    exchanges, answer = _conversation()
    decoder = HttpDecoder(CompletionStream)

    for request, response in exchanges:
        for feed, data in ((decoder.from_client, request), (decoder.from_server, response)):
            for start in range(0, len(data), size):
                feed(0, data[start : start + size])

    found = [(reply.request, answer_of(reply.outputs), reply.figures.completion_tokens) for reply in decoder.take()]
    assert found == [("nonce", answer, 48)] * 2


json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    "choices",
                    "delta",
                    "content",
                    "usage",
                    "prompt_tokens",
                    "timings",
                    "cache_n",
                    "prompt_n",
                    "done",
                    "message",
                    "eval_count",
                ]
            ),
            inner,
        )
    ),
)


@given(st.lists(json_values, max_size=4), st.sampled_from([CompletionStream, OllamaStream]))
def test_events_of_any_shape_give_a_reply_or_a_failure(events, stream_type):
    reply = read(*[(1, json.dumps(event).encode() + b"\n") for event in events], stream_type=stream_type)

    assert reply.failure or reply.figures.ending
