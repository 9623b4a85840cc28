"""What a sample says about its turn."""

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Workload
from tests.agent.worker.runs import TIER, WORKLOAD, on_timed_turns, run_of, step

FIELD_99_IS_1 = b"\x98\x06\x01"


async def test_every_sample_reports_the_workload_even_of_a_failed_turn(scripted, work):
    backend = scripted(on_turn=on_timed_turns("error"))

    outcome = await work(backend, run_of(step("load"), step("edit"), step("warm")))

    assert outcome.kinds == ["load", "edit", "edit", "prime", "warm"]
    assert outcome.each("workload") == [WORKLOAD] * 5


async def test_a_workload_field_that_this_agent_does_not_know_is_not_claimed(scripted, work):
    run = run_of(step("cold"), workload=Workload.FromString(WORKLOAD.SerializeToString() + FIELD_99_IS_1))
    assert FIELD_99_IS_1 in run.workload.SerializeToString()

    [sample] = (await work(scripted(), run)).samples

    assert sample.workload.SerializeToString() == WORKLOAD.SerializeToString()
    assert sample.workload != run.workload


async def test_what_was_sent_agrees_with_what_the_backend_counted(scripted, work):
    [sample] = (await work(scripted(), run_of(step("cold")))).samples

    assert (sample.tier_tokens, sample.caller, sample.ending) == (TIER, pb.CALLER_RAW, pb.ENDING_LENGTH)
    assert abs(sample.sent_tokens - sample.prompt_tokens) <= 4
    assert sample.stable_tokens + sample.suffix_tokens == sample.prompt_tokens
    assert sample.completion_tokens == sample.output_cap_tokens == WORKLOAD.output_tokens
    assert 0 < sample.first_output_ms <= sample.turn_ms
    assert not sample.tokens_estimated
    assert not sample.HasField("probe")


async def test_sizes_are_marked_as_guesses_when_the_backend_counts_nothing(scripted, work):
    outcome = await work(scripted(dialect="openai", usage="none"), run_of(step("cold")), dialect="openai")

    [sample] = outcome.samples
    assert sample.tokens_estimated
    assert not sample.HasField("prompt_tokens")


async def test_the_window_and_the_placement_are_read_after_the_turn(scripted, work):
    backend = scripted(dialect="ollama", window=2048, accelerator_share=0.5)

    [sample] = (await work(backend, run_of(step("load")), dialect="ollama")).samples

    assert (sample.window_tokens, sample.placement.accelerator_share) == (2048, 0.5)
