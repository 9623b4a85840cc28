"""The agent workload in the worker, through a stand-in for contenox's agent."""

import pytest

from ctxcert.tiers import tolerance_tokens
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import WORKLOAD_KIND_AGENT, Budget, Workload
from ctxcert_agent.target import LEAN_AGENT
from tests.agent.worker.runs import run_of, step
from tests.support.tool_backend import Tools, call

TIER = 6144
WORKLOAD = Workload(kind=WORKLOAD_KIND_AGENT, output_tokens=16, suffix_tokens=256, history_turns=5, seed=7)


@pytest.fixture
def play(work, stand_in_agent):
    async def outcome(backend, *steps, habit="sound", run=None, **target):
        fields = {"tier_tokens": TIER, "workload": WORKLOAD} | (run or {})
        return await work(backend, run_of(*steps, **fields), contenox=stand_in_agent(habit), **target)

    return outcome


def of_kind(outcome, kind):
    return [sample for sample in outcome.samples if sample.kind == kind]


@pytest.mark.parametrize(("dialect", "template"), [("llama-server", "lists"), ("vllm", "first"), ("openai", "quotes")])
@pytest.mark.long
async def test_each_kind_of_turn_fills_the_tier_whatever_the_template(play, tool_backend, dialect, template):
    backend = tool_backend(Tools(template=template), dialect=dialect)

    outcome = await play(
        backend, step("cold", 2), step("warm"), step("history"), step("probe", 1, probe_kinds=[1]), dialect=dialect
    )

    assert outcome.error is None
    full = [sample for sample in outcome.samples if sample.kind != pb.TURN_KIND_PRIME and sample.history_turn in (0, 5)]
    assert len(full) == 5
    for sample in full:
        assert TIER - tolerance_tokens(TIER) <= sample.prompt_tokens + 16 <= TIER
    for sample in outcome.samples:
        assert abs(sample.sent_tokens - sample.prompt_tokens) <= tolerance_tokens(TIER) / 2
    assert all(cold.reused_tokens <= cold.template_tokens for cold in of_kind(outcome, pb.TURN_KIND_COLD))
    [warm] = of_kind(outcome, pb.TURN_KIND_WARM)
    assert warm.new_tokens * 0.9 < warm.prefilled_tokens < 300
    assert outcome.samples[-1].probe.answered == outcome.samples[-1].probe.expected


async def test_a_conversation_is_a_request_tool_steps_and_the_next_request(play, tool_backend):
    turns = of_kind(await play(tool_backend(), step("history")), pb.TURN_KIND_HISTORY)

    assert [turn.agent.is_tool_step for turn in turns] == [False, True, True, True, False]
    assert [turn.HasField("routing_ms") for turn in turns] == [True, False, False, False, True]
    # The last routing call has to read all that the request before it added, as in a real session.
    assert turns[-1].routing_tokens - turns[-1].routing_reused_tokens > 3 * 256


@pytest.mark.long
async def test_the_curve_fills_the_tier_and_the_request_after_a_pause_is_routed(play, tool_backend):
    steps = [step("after_pause", pause_s=0.1), step("new_text", new_tokens=[0, 256, 1024, 8192])]

    outcome = await play(tool_backend(), *steps)

    [after_pause] = of_kind(outcome, pb.TURN_KIND_AFTER_PAUSE)
    assert after_pause.HasField("routing_ms")
    curve = of_kind(outcome, pb.TURN_KIND_NEW_TEXT)
    assert [turn.planned_new_tokens for turn in curve] == [0, 256, 1024]
    for turn in curve:
        assert abs(turn.prefilled_tokens - turn.planned_new_tokens) < 80
        assert TIER - tolerance_tokens(TIER) <= turn.prompt_tokens + 16 <= TIER


@pytest.mark.long
async def test_the_session_grows_the_same_whether_or_not_the_model_behaves(play, tool_backend):
    unruly = Tools(instead=lambda turn: [call("write_file", path="x"), call("nonesuch", path="y")])

    sound, calling = [await play(tool_backend(tools), step("history")) for tools in (None, unruly)]

    for one, other in zip(sound.each("prompt_tokens"), calling.each("prompt_tokens"), strict=True):
        assert abs(one - other) < 20  # the new code is drawn at random
    assert {sample.agent.calls for sample in calling.samples} == {2}
    assert all(sample.first_output_ms and sample.decode_ms_per_token for sample in calling.samples)


async def test_no_call_of_the_model_reaches_an_agent_that_would_run_it(play, tool_backend, tmp_path):
    target = str(tmp_path / "written")
    calls = [call("write_file", path=target)]
    backend = tool_backend(Tools(instead=lambda turn: calls, calls=lambda *_: calls))

    outcome = await play(backend, step("cold"), step("warm"), step("tool_call"), step("history"))

    assert {sample.agent.calls for sample in outcome.samples} == {1}
    assert not (tmp_path / "written").exists()


async def test_first_output_includes_the_routing_call(play, tool_backend):
    backend = tool_backend(on_turn=lambda turn: None if turn.tools else 0.3)

    [cold] = (await play(backend, step("cold"))).samples

    assert cold.first_output_ms > cold.routing_ms >= 300
    assert cold.routing_tokens > TIER - cold.agent.fixed_tokens - 1000


async def test_a_turn_that_is_cancelled_in_its_routing_call_says_so_and_the_next_is_sound(play, tool_backend):
    backend = tool_backend(on_turn=lambda turn: 60 if turn.number == 0 else None)
    cutoff = Budget(first_output_ms=500, turn_ms=500)

    outcome = await play(backend, step("cold"), step("warm"), run={"cold_cutoff": cutoff})

    assert outcome.each("ending") == [pb.ENDING_CANCELLED, pb.ENDING_STOP, pb.ENDING_LENGTH]
    assert outcome.samples[0].routing_ms > 0


@pytest.mark.parametrize(
    ("tools", "script", "expected"),
    [
        (Tools(), {}, "RIGHT"),
        (Tools(calls=lambda tool, path, turn: [call(tool, path=f"./{path}")]), {}, "RIGHT"),
        (Tools(uses_results=False), {}, "RESULT_UNUSED"),
        (Tools(calls=lambda tool, path, turn: "It is 1234."), {}, "NO_CALL"),
        (Tools(calls=lambda tool, path, turn: '<tool_call>{"name"'), {}, "MARKUP"),
        (Tools(), {"on_turn": lambda turn: "unparsed"}, "MARKUP"),
        (Tools(calls=lambda tool, path, turn: [call(tool, file=path)]), {}, "OFF_SCHEMA"),
        (Tools(calls=lambda tool, path, turn: [call(tool, path="src/other.py")]), {}, "WRONG_ARGUMENTS"),
    ],
)
@pytest.mark.long
async def test_a_trial_says_how_it_ended(play, tool_backend, tools, script, expected):
    outcome = await play(tool_backend(tools, **script), step("tool_call", 2))

    ends = [pb.ToolOutcome.Name(sample.agent.outcome) for sample in outcome.samples if sample.agent.outcome]
    assert (outcome.error, ends) == (None, [f"TOOL_OUTCOME_{expected}"] * 2)


@pytest.mark.parametrize(
    ("dialect", "template", "words"),
    [
        ("vllm", "refuses", "refuses tools; start it with --enable-auto-tool-choice"),
        ("openai", "refuses", "refuses tools; turn on"),
        ("llama-server", "drops", "--chat-template-file"),
    ],
)
async def test_a_server_without_tools_is_told_how_to_enable_them(play, tool_backend, dialect, template, words):
    outcome = await play(tool_backend(Tools(template=template), dialect=dialect), step("cold"), dialect=dialect)

    assert outcome.error.kind == pb.ERROR_KIND_UNSUPPORTED
    assert words in outcome.error.message


async def test_a_tier_that_the_tools_fill_is_too_small_but_not_for_a_lean_agent(play, tool_backend):
    small = {"tier_tokens": 2048}

    stock = await play(tool_backend(), step("cold"), run=small)
    lean = await play(tool_backend(), step("cold"), run=small, agent=LEAN_AGENT)

    assert (stock.samples, stock.error.kind) == ([], pb.ERROR_KIND_TIER_TOO_SMALL)
    assert "8 tools" in stock.error.message
    [cold] = lean.samples
    assert (cold.agent.tools, cold.agent.stock, cold.HasField("routing_ms")) == (2, False, False)


async def test_a_session_that_contenox_cuts_is_not_timed(play, tool_backend):
    outcome = await play(tool_backend(), step("cold"), habit="cuts", run={"tier_tokens": 32768})

    assert (outcome.samples, outcome.error.kind) == ([], pb.ERROR_KIND_SESSION_CUT)


async def test_tools_in_another_order_cost_timed_turns_the_cache_but_not_probes(play, tool_backend):
    steps = [step("warm", 3), step("probe", 3, probe_kinds=[1])]

    outcome = await play(tool_backend(cache="last"), *steps, habit="reorders")

    for warm in of_kind(outcome, pb.TURN_KIND_WARM):
        assert warm.agent.tools_reordered
        assert warm.reused_tokens < warm.agent.fixed_tokens
    assert outcome.samples[-1].prefilled_tokens < 100


async def test_the_backends_key_is_sent_by_the_gateway(play, tool_backend, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")

    outcome = await play(tool_backend(api_key="hunter2"), step("load"), step("cold"), api_key_env="KEY")

    assert (outcome.error, outcome.kinds) == (None, ["load", "cold"])


async def test_a_call_that_the_server_cannot_parse_does_not_fail_a_timed_turn(play, tool_backend):
    """Our output cap can cut a call short, and that is no fault of the backend."""
    backend = tool_backend(on_turn=lambda turn: "unparsed" if turn.tools else None)

    outcome = await play(backend, step("history"))

    assert outcome.error is None
    assert [turn.agent.outcome for turn in of_kind(outcome, pb.TURN_KIND_HISTORY)] == [pb.TOOL_OUTCOME_MARKUP] * 5
    assert [turn.agent.is_tool_step for turn in outcome.samples[1:]] == [False, True, True, True, False]
