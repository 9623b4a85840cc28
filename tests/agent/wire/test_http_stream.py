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
from ctxcert_agent.wire.reply import answer_of
from tests.agent.wire.frames import delta, finish, read

RECORDED = Path(__file__).parents[2] / "recordings" / "engines"


@pytest.mark.parametrize(("status", "kind"), [(504, pb.ERROR_KIND_BACKEND), (503, pb.ERROR_KIND_UNREACHABLE)])
def test_a_turn_that_a_gateway_gave_up_on_counts_against_the_tier(status, kind):
    assert read((14_000, b"<html>Gateway</html>"), status=status).failure.kind == kind


def test_missing_details_leave_reuse_unknown_and_not_zero():
    reply = read((1, delta(content="a") | {"usage": None}), (2, finish(prompt_tokens=90, prompt_tokens_details=None)))

    assert (reply.failure, reply.figures.prompt_tokens, reply.figures.HasField("reused_tokens")) == (None, 90, False)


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
@pytest.mark.long
def test_events_of_any_shape_give_a_reply_or_a_failure(events, stream_type):
    reply = read(*[(1, json.dumps(event).encode() + b"\n") for event in events], stream_type=stream_type)

    assert reply.failure or reply.figures.ending


@pytest.mark.parametrize("client_has_left", [False, True])
def test_a_refusal_is_the_backends_even_if_the_caller_reads_only_its_status(client_has_left):
    decoder = HttpDecoder(CompletionStream)
    decoder.from_client(0, b"POST /v1/chat/completions HTTP/1.1\r\nHost: tap\r\nContent-Length: 2\r\n\r\n{}")
    decoder.from_server(1, b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 40\r\n\r\n")
    if client_has_left:
        decoder.from_client(2, b"")
        decoder.from_server(2, b"")

    [reply] = decoder.take()

    assert reply.failure.kind == pb.ERROR_KIND_BUSY
