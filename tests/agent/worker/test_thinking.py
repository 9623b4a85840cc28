"""A run switches thinking as its workload asks, and each sample says what the model then did."""

import json

import pytest

from ctxcert.facts import known
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND
from ctxcert.v1.policy_pb2 import Workload
from ctxcert_agent.backends.openai import CompletionStream
from ctxcert_agent.callers.chain import Chain
from ctxcert_agent.wire.reply import Output, Reply
from ctxcert_agent.worker.reasoning import shows_reasoning
from tests.agent.worker.runs import PINNED, WORKLOAD, run_of, step

DIALECTS = ["llama-server", "vllm", "ollama", "openai"]


def cold_run(thinking=False, **fields):
    workload = Workload(thinking=thinking)
    workload.MergeFrom(WORKLOAD)
    return run_of(step("cold"), workload=workload, **fields)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_hybrid_model_thinks_only_when_asked_and_its_prompts_are_sized_for_that(work, thinker, dialect):
    backend = thinker(dialect=dialect)
    surplus = []

    for thinking in (True, False):
        outcome = await work(backend, cold_run(thinking), dialect=dialect, facts=PINNED)

        [sample] = outcome.samples
        assert (outcome.error, sample.workload.thinking) == (None, thinking)
        assert (sample.HasField("reasoned"), sample.reasoned) == (True, thinking)
        surplus.append(sample.prompt_tokens - sample.sent_tokens)
    assert surplus[0] == surplus[1]


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_model_that_cannot_think_is_measured_when_asked_to(work, thinker, dialect):
    outcome = await work(thinker(dialect=dialect, model="never"), cold_run(thinking=True), dialect=dialect)

    assert (outcome.error, outcome.each("reasoned")) == (None, [False])


@pytest.mark.parametrize("dialect", ["llama-server", "vllm"])
async def test_a_template_without_a_switch_is_sent_none(work, thinker, dialect):
    backend = thinker(dialect=dialect, model="always")

    outcome = await work(backend, cold_run(), dialect=dialect)

    assert (outcome.each("think"), outcome.each("reasoned"), backend.switches()) == (["auto"], [True], [{}])


@pytest.mark.parametrize("dialect", ["llama-server", "vllm", "openai"])
async def test_a_server_that_refuses_the_switch_is_measured_without_it_in_every_run(work, thinker, dialect):
    backend = thinker(dialect=dialect, refuses_none=True)

    first = await work(backend, cold_run(), dialect=dialect)
    warm = await work(backend, run_of(step("warm"), nonce=first.samples[0].nonce), dialect=dialect)

    assert (first.error, warm.error) == (None, None)
    assert {(sample.think, sample.reasoned) for sample in first.samples + warm.samples} == {("auto", True)}


async def test_a_server_that_stops_refusing_gets_the_switch_again(work, thinker):
    backend = thinker(dialect="openai", refuses_none=True)
    await work(backend, cold_run(), dialect="openai")
    backend.refuses_none = False

    first = await work(backend, cold_run(), dialect="openai")
    warm = await work(backend, run_of(step("warm"), nonce=first.samples[0].nonce), dialect="openai")

    assert {(sample.think, sample.reasoned) for sample in first.samples + warm.samples} == {("off", False)}


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.long
async def test_the_chain_carries_the_switch_to_the_backend(work, thinker, stand_in, thinking):
    facts = known(FACT_SOURCE_BACKEND, contenox_version="v1.0.0")

    outcome = await work(thinker(), cold_run(thinking), facts=facts, contenox=stand_in)

    assert (outcome.each("caller"), outcome.each("reasoned")) == ([pb.CALLER_ACP], [thinking])


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.long
async def test_a_raw_turn_tells_modeld_which_way_to_render_its_template(work, scripted, thinking):
    backend = scripted(dialect="modeld")

    outcome = await work(backend, cold_run(thinking), dialect="modeld")

    assert (outcome.error, backend.enable_thinking) == (None, thinking)


def test_the_chains_digest_is_that_of_the_first_release():
    assert Chain(None).digest == "sha256:9034a84d6e6a508593ab93bac6381950caded154bd2fbcd8c2bbc5c75b32d86e"


@pytest.mark.parametrize(
    ("text", "kind", "reasoned"),
    [
        ("<think>Let me see.</think> 1234", pb.TURN_KIND_COLD, True),
        ("<think>\n\n</think>\n\n1234", pb.TURN_KIND_PROBE, False),
        ("Let me see.</think> 1234", pb.TURN_KIND_PROBE, True),
        ("This function strips </think> from a text.", pb.TURN_KIND_WARM, False),
        ("", pb.TURN_KIND_WARM, None),
    ],
)
def test_only_words_between_the_tags_are_reasoning(text, kind, reasoned):
    assert shows_reasoning(Reply(0, outputs=[Output(1, text)] if text else []), kind) is reasoned


@pytest.mark.parametrize(("reasoning_tokens", "reasoned"), [(0, False), (40, True)])
def test_reasoning_that_the_server_only_counts_is_reasoning(reasoning_tokens, reasoned):
    stream = CompletionStream(Reply(0))
    stream.status = 200
    usage = {"completion_tokens": 41, "completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}

    stream.feed(1, b"data: " + json.dumps({"choices": [{"delta": {"content": "OK"}}], "usage": usage}).encode() + b"\n")

    assert shows_reasoning(stream.reply, pb.TURN_KIND_WARM) is reasoned
