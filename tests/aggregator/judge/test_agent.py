"""The agent workload against the real judge, with turns drawn from a model of a cell."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from benchmarks.renewals import recheck
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.bundle_pb2 import Basis
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.climb.plan import next_run
from ctxcert_aggregator.judge.climb.stored import Change
from ctxcert_aggregator.judge.evidence import Evidence, PastRun
from ctxcert_aggregator.judge.gates import tool_calls
from ctxcert_aggregator.judge.record.tiers import first_with_room
from ctxcert_aggregator.judge.skew import needed_by
from ctxcert_aggregator.judge.tier import Tier
from ctxcert_aggregator.policy.profiles import built_in_profiles
from ctxcert_aggregator.rules.outcomes import deserves_retry, lowest_fault
from ctxcert_cli.actions.certify import exit_status
from tests.support import simulator
from tests.support.simulator import Model, judge, known_cell

LOW, HIGH = 16384, 32768
FIXED = 9000


def coding(*tiers, floor=0.8):
    profile = built_in_profiles()["coding"]
    profile.tiers[:] = tiers or (LOW, HIGH)
    profile.least_load_s = 0
    profile.tool_calls.floor = floor
    return profile


@dataclass
class Agent:
    right: Callable = lambda tier: 1  # the chance that a trial goes well
    fault: int = pb.TOOL_OUTCOME_MARKUP
    change: Callable = lambda sample: None  # for each turn through the agent
    cut_from: int = 2**31

    def measure(self, profile=None, level=LEVEL_FULL, seed=0, basis=None):
        rng = random.Random(seed)
        evidence = Evidence(known_cell(), profile or coding(), level, [], basis=basis)
        while run := next_run(evidence, climb_ladder(evidence)):
            run.id = str(len(evidence.runs))
            assert len(evidence.runs) < 200, "the ladder does not end"
            error = self._error(run)
            samples = [] if error else [self._turn(run, each, rng) for each in simulator.carry_out(run, Model(), rng)]
            evidence = replace(
                evidence, samples=[*evidence.samples, *samples], runs=[*evidence.runs, PastRun(run, error)]
            )
        return evidence

    def carry_out(self, run):
        rng = random.Random(0)
        return [self._turn(run, each, rng) for each in simulator.carry_out(run, Model(), rng)]

    def certify(self, *arguments, **options):
        return judge(self.measure(*arguments, **options))

    def _error(self, run):
        if not run.short_context and run.tier_tokens < FIXED + 2000:
            return pb.Error(kind=pb.ERROR_KIND_TIER_TOO_SMALL, message="the tools take 9000 tokens")
        if run.tier_tokens >= self.cut_from:
            return pb.Error(kind=pb.ERROR_KIND_SESSION_CUT, message="contenox cut 1 of 8 files")
        return None

    def _turn(self, run, sample, rng):
        if run.short_context or sample.kind == pb.TURN_KIND_LOAD:
            return sample
        is_request = sample.kind == pb.TURN_KIND_COLD or sample.history_turn in (1, run.workload.history_turns)
        sample.agent.CopyFrom(pb.AgentTurn(fixed_tokens=FIXED, tool_tokens=8000, tools=39, stock=True))
        sample.agent.is_tool_step = not is_request
        if is_request:
            sample.routing_ms = 300
            sample.routing_tokens = run.tier_tokens - FIXED
        if sample.kind == pb.TURN_KIND_TOOL_CALL:
            sample.agent.outcome = pb.TOOL_OUTCOME_RIGHT if rng.random() < self.right(run.tier_tokens) else self.fault
        self.change(sample)
        return sample


def read_again(sample, at_high_ms):
    sample.reused_tokens = 3
    sample.prefilled_tokens = sample.prompt_tokens - 3
    sample.first_output_ms = at_high_ms if sample.tier_tokens == HIGH else 3000
    sample.turn_ms = sample.first_output_ms + 5000


def test_a_sound_agent_is_certified_and_the_record_says_what_it_costs():
    record = Agent().certify()

    agent = record.tiers[-1].agent
    assert (record.certified_context, record.scope.workload) == (HIGH, "agent")
    assert (agent.free_tokens, agent.routing_ms.p50, agent.routing_tokens) == (HIGH - FIXED - 256, 300, HIGH - FIXED)
    assert (agent.tool_calls.hits, agent.tool_calls.count) == (30, 30)
    assert f"At 32k that leaves {HIGH - FIXED - 256} for your code" in " ".join(record.remarks)
    steps = [row for row in record.reuse_slope if row.tier_tokens == HIGH and row.history_turn]
    assert [row.is_tool_step for row in steps] == [False, *[True] * 8, False]


def test_calls_that_break_at_depth_get_the_tier_below():
    record = Agent(right=lambda tier: tier < HIGH).certify()

    assert (record.certified_context, record.tiers[-1].failed_gates) == (LOW, ["tool_calls"])
    assert "as markup in the text" in record.obstacle
    assert "right at a lower tier" in record.obstacle


def test_markup_at_the_first_tier_points_at_the_parser():
    assert "tool-call parser" in Agent(right=lambda tier: 0).certify().obstacle


@pytest.mark.parametrize(("right", "least", "most"), [(0.97, 0.99, 1), (0.9, 0.95, 1), (0.75, 0, 0.1), (0.6, 0, 0)])
def test_how_often_a_noisy_model_passes_the_gate(right, least, most):
    profile = coding(LOW)
    passed = 0
    for seed in range(200):
        rng = random.Random(seed)
        samples = []
        finding = None
        while finding is None or finding.need:
            for _ in range(finding.need.step.count if finding else 0):
                outcome = pb.TOOL_OUTCOME_RIGHT if rng.random() < right else pb.TOOL_OUTCOME_NO_CALL
                fields = {"tier_tokens": LOW, "ending": pb.ENDING_STOP, "agent": pb.AgentTurn(outcome=outcome)}
                samples.append(pb.Sample(kind=pb.TURN_KIND_TOOL_CALL, **fields))
            tier = Tier.unreached(Evidence(None, profile, LEVEL_FULL, samples), LOW)
            finding = tool_calls.check(replace(tier, certifies=True))
        passed += finding.verdict == tool_calls.PASS
    assert least <= passed / 200 <= most


def test_trials_that_run_out_while_thinking_neither_pass_nor_fail():
    def runs_out(sample):
        sample.ended_while_thinking = sample.kind == pb.TURN_KIND_TOOL_CALL

    record = Agent(right=lambda tier: 0, change=runs_out).certify()

    assert (record.certified_context, record.tiers[0].failed_gates) == (0, [])
    assert "raise output_tokens" in record.obstacle


def test_without_the_gate_the_record_is_provisional():
    profile = coding(LOW, floor=0)

    record = Agent(right=lambda tier: 0).certify(profile)

    assert (record.provisional_context, [each.code for each in record.reservations]) == (LOW, ["tool_calls_unchecked"])
    assert "TURN_KIND_TOOL_CALL" not in needed_by(profile)


def test_an_agent_of_the_last_release_is_too_old_for_it():
    assert {"Workload.kind", "WORKLOAD_KIND_AGENT", "TURN_KIND_TOOL_CALL"} <= needed_by(coding())


def test_tiers_that_are_too_small_do_not_end_the_ladder():
    record = Agent().certify(coding(1024, 2048, 4096, 8192, LOW))

    assert record.certified_context == LOW
    assert record.obstacle.startswith("That is the largest tier of this run; ")
    assert exit_status(record, 1024) == 0


def test_the_first_tier_with_room_decides_whether_a_cell_has_failed():
    record = Agent(right=lambda tier: 0).certify(coding(4096, LOW))

    assert first_with_room(record.tiers).failed_gates == ["tool_calls"]


def test_when_the_tools_alone_fill_every_tier_the_verdict_says_so():
    record = Agent().certify(coding(4096, 8192))

    assert record.obstacle.startswith(
        "8k is too small for the agent (gate agent_room). The tools take 9000 tokens; use"
    )
    assert (exit_status(record, 1), deserves_retry(record)) == (1, False)


def test_a_session_that_is_cut_only_once_is_played_again():
    cuts = [pb.Error(kind=pb.ERROR_KIND_SESSION_CUT, message="contenox left a file out")]

    class CutOnce(Agent):
        def _error(self, run):
            return cuts.pop() if cuts and run.tier_tokens == HIGH else None

    assert (CutOnce().certify().certified_context, cuts) == (HIGH, [])


def test_a_session_that_contenox_cuts_fails_that_tier_and_no_other_profile():
    evidence = Agent(cut_from=HIGH).measure()

    record = judge(evidence)
    assert (record.certified_context, record.tiers[-1].failed_gates) == (LOW, ["agent_room"])
    assert lowest_fault(climb_ladder(evidence)) is None


@pytest.mark.parametrize(("at_high_ms", "claim"), [(4000, HIGH), (12_000, LOW)])
def test_routing_that_evicts_the_cache_is_named_and_only_the_budgets_decide(at_high_ms, claim):
    def evicts(sample):
        if sample.history_turn and sample.routing_ms:
            read_again(sample, at_high_ms)

    record = Agent(change=evicts).certify()

    assert record.certified_context == claim
    said = record.obstacle if claim == LOW else " ".join(record.remarks)
    assert "routing call evicts the backend's only cache" in said


def test_tools_that_change_order_are_named():
    def reorders(sample):
        if sample.kind in (pb.TURN_KIND_WARM, pb.TURN_KIND_HISTORY):
            sample.agent.tools_reordered = True
            read_again(sample, 12_000)

    record = Agent(change=reorders).certify(level=LEVEL_QUICK)

    assert record.provisional_context == LOW
    assert "tools in another order" in record.obstacle
    assert "evicts" not in record.obstacle


def test_tools_that_change_order_are_named_when_most_steps_had_the_same_order_by_chance():
    steps = itertools.count()

    def reorders_once(sample):
        if sample.kind == pb.TURN_KIND_WARM and sample.tier_tokens == HIGH and next(steps) == 0:
            sample.agent.tools_reordered = True
            read_again(sample, 12_000)

    record = Agent(change=reorders_once).certify(level=LEVEL_QUICK)

    assert "tools in another order" in record.summary + " ".join(record.remarks)


def test_a_slow_routing_call_is_named_when_no_cache_is_lost():
    def slow_routing(sample):
        if sample.history_turn == 10 and sample.tier_tokens == HIGH:
            sample.MergeFrom(pb.Sample(routing_ms=11_000, first_output_ms=12_000, turn_ms=17_000))

    assert "routing call took 11 s" in Agent(change=slow_routing).certify(level=LEVEL_QUICK).obstacle


@pytest.mark.parametrize(
    ("pace_ms", "unstreamed", "failed"), [(20, False, []), (95, False, ["turn"]), (50, True, ["first_output"])]
)
def test_a_short_call_counts_as_an_answer_of_full_length(pace_ms, unstreamed, failed):
    def calls(sample):
        if sample.kind == pb.TURN_KIND_WARM:
            sample.MergeFrom(pb.Sample(completion_tokens=20, decode_ms_per_token=pace_ms, ending=pb.ENDING_STOP))
            sample.turn_ms = 1000 + 20 * pace_ms
            sample.agent.unstreamed = unstreamed

    profile = coding(LOW)
    profile.warm.turn_ms = 20_000

    assert Agent(change=calls).certify(profile, level=LEVEL_QUICK).tiers[0].failed_gates == failed


def test_stored_trials_count_only_if_fresh_ones_agree():
    """A server may have been restarted without its tool-call parser, and no fact of the cell need show that."""
    screened = Agent().measure(level=LEVEL_QUICK)

    assert recheck(screened, Agent().carry_out)[1] is None
    _, disagreement = recheck(screened, Agent(right=lambda tier: 0).carry_out)
    assert (disagreement.change, disagreement.sentence) == (
        Change.WORSE,
        "fresh turns at 32k failed the gate tool_calls",
    )


def test_stored_trials_that_failed_are_dropped_once_the_parser_is_fixed():
    broken = Agent(right=lambda tier: 0)
    screened = broken.measure(level=LEVEL_QUICK)

    assert recheck(screened, broken.carry_out)[1] is None
    assert recheck(screened, Agent().carry_out)[1].change == Change.BETTER


@pytest.mark.parametrize("of_other_node", [False, True])
def test_a_renewal_takes_trials_of_its_own(of_other_node):
    basis = Basis(record=Agent().certify(), of_other_node=of_other_node)

    assert Agent().certify(basis=basis).tiers[-1].agent.tool_calls.count == 10
    assert Agent(right=lambda tier: 0).certify(basis=basis).certified_context == 0


@pytest.mark.parametrize("unstreamed", [False, True])
def test_a_probe_whose_answer_is_held_back_until_its_end_is_no_stall(unstreamed):
    def long_answer(sample):
        sample.agent.unstreamed = unstreamed
        if sample.kind == pb.TURN_KIND_PROBE:
            sample.streamed_ms = 9900 if sample.probe.depth == 1 and unstreamed else 0
            sample.first_output_ms = 10_000 if sample.probe.depth == 1 else 100
            sample.agent.calls = int(sample.probe.depth == 1 and not unstreamed)

    assert Agent(change=long_answer).certify(coding(LOW)).certified_context == LOW


def test_timed_turns_whose_calls_cannot_be_parsed_say_so_and_disprove_no_other_profile():
    def unparsed(sample):
        if sample.kind == pb.TURN_KIND_WARM:
            sample.agent.outcome = pb.TOOL_OUTCOME_MARKUP
            sample.ClearField("prompt_tokens")

    evidence = Agent(change=unparsed).measure(level=LEVEL_QUICK)

    assert "could not parse" in judge(evidence).obstacle
    assert lowest_fault(climb_ladder(evidence)) is None
