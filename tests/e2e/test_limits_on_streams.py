"""Backends and callers that never end are cut off, and answers just within the limits are read."""

import asyncio
import contextlib
import gzip
import itertools
import json
import sys
import zlib

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxcert import limits
from ctxcert_agent.backends.modeld.client import ModeldClient
from ctxcert_agent.backends.modeld.wire import ModeldDecoder
from ctxcert_agent.backends.openai import OpenAI
from ctxcert_agent.failure import Failure
from ctxcert_agent.processes import child
from ctxcert_agent.session.editor import Editor
from ctxcert_agent.session.gateway import Gateway
from ctxcert_agent.target import Target
from ctxcert_agent.wire import filler
from ctxcert_agent.wire.compression import BodyDecoder
from ctxcert_agent.wire.endpoint import Endpoint
from ctxcert_agent.wire.reply import Output, Reply
from ctxcert_agent.wire.tap import Tap
from tests.support.capped import capped
from tests.support.command import AGENT, write_policy
from tests.support.misleading_streams import LOADING_BANNER
from tests.support.scripted import Handler

MIB = 2**20


def event(**delta):
    return f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n".encode()


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "ANSWER_BYTES", MIB)
    monkeypatch.setattr(limits, "REQUEST_BYTES", MIB)
    monkeypatch.setattr(limits, "ANSWER_PIECES", 20)


def flooding(backend, piece, *, compressed=False):
    """Make a scripted backend answer each timed turn with one piece, over and over. It gives up after 1 GiB."""

    class Flood(backend.RequestHandlerClass):
        def stream(self, turn, *rest):
            if not turn.is_timed:
                super().stream(turn, *rest)
                return
            self.close_connection = True
            self.send_response(200)
            if compressed:
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            packer = zlib.compressobj(1, wbits=31)
            block = piece * (MIB // len(piece))
            for _ in range(1024):
                self.wfile.write(packer.compress(block) + packer.flush(zlib.Z_SYNC_FLUSH) if compressed else block)

    backend.RequestHandlerClass = Flood
    return backend


WORDS = event(content="word " * 200)


@pytest.mark.long
@pytest.mark.parametrize(
    ("route", "piece", "compressed", "words"),
    [
        ("raw", WORDS, False, "does not end: it was cut off at the limit of 64 MiB"),
        ("raw", WORDS, True, "does not end: it was cut off at the limit of 64 MiB"),
        ("raw", event(content=" "), False, "does not end: it was cut off at the limit of 500,000 pieces"),
        ("raw", b"x", False, "an endless line"),
        ("tap", WORDS, False, "the backend's answer does not end"),
        ("tap", WORDS, True, "the backend's answer does not end"),
        ("gateway", WORDS, False, "the backend's answer does not end"),
    ],
    ids=["raw", "raw gzip", "raw blanks", "raw line", "tap", "tap gzip", "gateway"],
)
def test_an_endless_answer_is_cut_off_under_a_cap(
    tmp_path, scripted, tool_backend, stand_in, stand_in_agent, route, piece, compressed, words
):
    backend = tool_backend(window=32768) if route == "gateway" else scripted()
    flooding(backend, piece, compressed=compressed)
    caller = {"raw": ["--raw"], "tap": ["--contenox", stand_in], "gateway": ["--contenox", stand_in_agent()]}[route]
    policy = write_policy(tmp_path, AGENT if route == "gateway" else None)

    result = capped(
        "certify", "--url", backend.url, "--policy", policy, "--state-dir", tmp_path, "--level", "quick", *caller
    )

    assert words in " ".join((result.stdout + result.stderr).split())
    assert result.status == 1


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_a_body_of_exactly_the_limit_is_read_and_one_byte_more_is_not(small_limits, encoding):
    def decode(body):
        decoder = BodyDecoder(h11.Response(status_code=200, headers=[("Content-Encoding", encoding)]))
        return decoder.decode(gzip.compress(body) if encoding == "gzip" else body)

    assert decode(b"x" * MIB) == b"x" * MIB
    with pytest.raises(Failure, match="limit of 1 MiB"):
        decode(b"x" * (MIB + 1))


def read_stream(data):
    stream = OpenAI.stream_type(Reply(0))
    stream.status = 200
    stream.feed(0, data)
    return stream.reply


def test_as_many_lines_as_the_limit_are_read_and_one_more_is_not(small_limits):
    within = read_stream(event(content="a") * 10)

    assert (len(within.outputs), within.failure) == (10, None)
    assert "limit of 20 pieces" in str(read_stream(event(content="a") * 10 + b"\n").failure)


@pytest.mark.parametrize(
    ("call", "most"),
    [({"function": {"name": "f"}}, limits.TOOL_CALLS), ({"index": 0, "function": {"arguments": "x" * 1024}}, 256)],
)
def test_tool_calls_are_limited_in_number_and_size(call, most):
    assert read_stream(event(tool_calls=[call]) * most).failure is None
    assert "tool calls do not end" in str(read_stream(event(tool_calls=[call]) * (most + 1)).failure)


async def test_a_deep_list_of_models_is_the_backends_failure(scripted):
    class Deep(Handler):
        def route(self, body):
            self.reply("[" * 2000 + "]" * 2000)

    server = scripted()
    server.RequestHandlerClass = Deep

    with pytest.raises(Failure, match="/v1/models is nested more than 100 levels deep"):
        await OpenAI(Target(server.url, model="m")).ask("/v1/models")


async def test_the_gateway_refuses_a_deep_request(scripted):
    requests = []
    async with Gateway(OpenAI(Target(scripted().url, model="m")), requests.append) as gateway:
        through = OpenAI(Target(f"http://{gateway.address}", model="m"))
        status, _ = await through.fetch("/v1/chat/completions", {"messages": json.loads("[" * 200 + "]" * 200)})

    assert (status, requests) == (400, [])


@given(st.lists(st.sampled_from([*LOADING_BANNER, "━", "llama-swap ", "word", "━ word", "word ━", " "])))
def test_watching_piece_by_piece_finds_the_first_content(texts):
    outputs = [Output(0, text) for text in texts]
    watch = filler.ContentWatch()

    seen = next((count for count, output in enumerate(outputs) if watch.sees_content(output)), None)

    expected = (count for count in range(len(outputs)) if filler.from_first_content(outputs[: count + 1]))
    assert seen == next(expected, None)


@pytest.mark.parametrize(("text", "words"), [("a", "limit of 20 pieces"), ("a" * 2 * MIB, "limit of 1 MiB")], ids=len)
async def test_an_endless_modeld_is_cut_off_raw_and_at_the_tap(small_limits, scripted, text, words):
    server = scripted(dialect="modeld")
    server.answer = lambda method, *_: itertools.repeat({"text": text}, 100) if method == "Decode" else [{"a": 1}]

    with contextlib.closing(ModeldClient(server.url)) as client:
        with pytest.raises(Failure, match=words):
            await client.call("Decode", {})
        assert (await client.call("Status", {})).response == {"a": 1}  # the next call has a limit of its own
    async with Tap(Endpoint("127.0.0.1", server.port), ModeldDecoder) as tap:
        with contextlib.closing(ModeldClient(f"http://{tap.address}")) as client, contextlib.suppress(Failure):
            await client.call("Decode", {})
        [reply] = tap.take()

    assert words in str(reply.failure)


async def test_the_tap_cuts_off_an_endless_request_and_serves_the_next_turn(small_limits, scripted):
    server = scripted()
    backend = OpenAI(Target(server.url, model="m"))
    async with Tap(backend.endpoint, backend.new_decoder) as tap:
        through = OpenAI(Target(f"http://{tap.address}", model="m"))
        await through.raw_turn([{"role": "user", "content": "x" * 2 * MIB}], 1, lambda _: None)
        [cut] = tap.take()
        await through.raw_turn([{"role": "user", "content": "x"}], 1, lambda _: None)
        [sound] = tap.take()

    assert str(cut.failure) == "contenox sent more than 1 MiB in one turn"
    assert (sound.failure, len(sound.outputs)) == (None, 1)


def printing(text):
    return [sys.executable, "-S", "-c", f"for _ in range(10_000): print({text}, end='')"]


async def test_a_command_of_contenox_that_prints_without_end_is_stopped(small_limits, tmp_path):
    with pytest.raises(Failure, match="contenox's output does not end"):
        await child.output_of(printing("'x' * 9999"), tmp_path, {})


@pytest.mark.parametrize(("text", "words"), [("'x' * 9999", "1 MiB"), (r"'{}\n'", "20 pieces")])
async def test_a_session_that_prints_without_end_is_stopped(small_limits, tmp_path, text, words):
    events = asyncio.Queue()
    editor = Editor(await child.start(printing(text), tmp_path, {}, talk=True), events.put_nowait)

    ending = await asyncio.wait_for(events.get(), 60)
    await editor.close()

    assert ending.last_words == f"contenox's output does not end: it was cut off at the limit of {words}"
