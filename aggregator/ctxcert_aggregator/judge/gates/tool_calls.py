"""The gate `tool_calls`: at depth the model makes the call that it is asked for, and uses the result."""

import math

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.run_pb2 import Step
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.samples.tool_trials import Trials, score_trials
from ctxcert_aggregator.judge.tier import Finding, Need, Tier
from ctxcert_aggregator.judge.turn_kinds import TOOL_CALL
from ctxcert_aggregator.policy.profiles import checks_tool_calls

LEAST_TRIALS = 10  # fewer give no verdict
# The counts of trials that are asked for, one after the other. At the last, the score itself decides.
_SCREENING_LOOKS = (LEAST_TRIALS, 20, 40, 80, 160)
_CERTIFYING_LOOKS = (30, 60, 120, 240)
# In standard errors from the floor. With a floor of 0.8, the binomial distribution says that a model that is right
# 70, 75, 80, 85 or 90% of the time is certified in 0.5, 4, 38, 94 or 100% of measurements.
_CLEARLY_OVER = 1.64
_CLEARLY_UNDER = 3

_FAULT_WORDS = {
    pb.TOOL_OUTCOME_NO_CALL: "the model made no call",
    pb.TOOL_OUTCOME_MARKUP: "the call came back as markup in the text, or could not be parsed",
    pb.TOOL_OUTCOME_OFF_SCHEMA: "the call did not fit the schema of any tool",
    pb.TOOL_OUTCOME_WRONG_ARGUMENTS: "the call had the wrong tool or arguments",
    pb.TOOL_OUTCOME_RESULT_UNUSED: "the call was right, but the answer did not use its result",
}
_PARSER_ADVICE = "check that the server's tool-call parser and chat template are those for this model"
_MODEL_ADVICE = "try a model that is trained for tools, or an agent with fewer of them"
_DEPTH_ADVICE = "calls were right at a lower tier, so try a higher KV precision or a model for longer contexts"


def check(tier: Tier) -> Finding | None:
    if not checks_tool_calls(tier.profile):
        return None
    floor = tier.profile.tool_calls.floor
    trials = _trials_at(tier)
    looks = _CERTIFYING_LOOKS if tier.certifies else _SCREENING_LOOKS
    if trials.count < LEAST_TRIALS:
        return _ask_for_more(trials, looks)
    figures = f"{trials.right} of {trials.count} tool calls were correct and used, and {floor:.0%} must be"
    is_last_look = trials.count >= looks[-1]
    error = 0 if is_last_look else math.sqrt(floor * (1 - floor) / trials.count)
    least_to_go_on = floor - _CLEARLY_UNDER * error
    if (trials.right + trials.unfinished) / trials.count < least_to_go_on:
        return Finding(FAIL, f"{figures}. {_what_went_wrong(tier, trials)}")
    if trials.right / trials.count < least_to_go_on:
        cause = f"{trials.unfinished} ran out of output while thinking; raise output_tokens."
        return Finding(INCONCLUSIVE, f"{figures}.", cause=cause)
    least_to_pass = min(1, floor + _CLEARLY_OVER * error) if tier.certifies else floor
    if trials.count >= looks[0] and trials.right / trials.count >= least_to_pass:
        return Finding(PASS, f"{figures}.")
    return _ask_for_more(trials, looks)


def _trials_at(tier: Tier) -> Trials:
    return tier.remembered("tool trials", lambda: score_trials(tier.samples(TOOL_CALL)))


def _ask_for_more(trials: Trials, looks: tuple[int, ...]) -> Finding:
    next_look = min(look for look in looks if look > trials.count)
    step = Step(kind=TOOL_CALL, count=next_look - trials.count, evidence_before=trials.count)
    return Finding(INCONCLUSIVE, f"Too few tool calls to judge ({trials.count}).", Need(step))


def _what_went_wrong(tier: Tier, trials: Trials) -> str:
    """Return a sentence on the commonest fault, with what to try."""
    [(fault, times)] = trials.faults.most_common(1)
    if any(_trials_at(tier.at(tokens)).count for tokens in tier.profile.tiers if tokens < tier.tokens):
        advice = _DEPTH_ADVICE
    elif fault == pb.TOOL_OUTCOME_MARKUP:
        advice = _PARSER_ADVICE
    else:
        advice = _MODEL_ADVICE
    return f"In {times}, {_FAULT_WORDS[fault]}; {advice}."
