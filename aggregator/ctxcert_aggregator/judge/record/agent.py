"""What a record says of a contenox agent: what it costs at each tier, and when it is what stops one."""

import statistics
from collections.abc import Iterator, Sequence

from ctxcert.answers.lifecycle import claim_of
from ctxcert.messages import label
from ctxcert.text.units import format_ms, format_tokens
from ctxcert.v1.record_pb2 import AgentResult, Record, Score, TierResult
from ctxcert.v1.sample_pb2 import Sample, ToolOutcome
from ctxcert_aggregator.judge.evidence import PASS, Evidence
from ctxcert_aggregator.judge.samples.percentiles import percentiles
from ctxcert_aggregator.judge.samples.reuse import cache_use
from ctxcert_aggregator.judge.samples.scoring import TimeFigure
from ctxcert_aggregator.judge.samples.tool_trials import score_trials
from ctxcert_aggregator.judge.samples.turns import completed
from ctxcert_aggregator.judge.tier import Tier
from ctxcert_aggregator.judge.turn_kinds import COLD, HISTORY, PRIME, PROBE, WARM

_WAITING_GATES = (TimeFigure.FIRST_OUTPUT, TimeFigure.TURN)
_LARGE_SHARE = 0.25
_LEAN = "such as --agent lean"


def result(tier: Tier) -> AgentResult | None:
    """Return the agent's figures at a tier, or None if no turn went through one."""
    samples = _through_agent(tier.samples())
    if not samples:
        return None
    agent = samples[-1].agent
    workload = tier.profile.workload
    trials = score_trials(samples)
    found = AgentResult(
        stock=agent.stock,
        fixed_tokens=agent.fixed_tokens,
        tool_tokens=agent.tool_tokens,
        tools=agent.tools,
        free_tokens=max(0, tier.tokens - agent.fixed_tokens - workload.output_tokens),
        tool_calls=Score(hits=trials.right, count=trials.count - trials.unfinished),
        tool_faults={label(ToolOutcome, fault): times for fault, times in trials.faults.items()},
    )
    routed = [turn for turn in samples if turn.history_turn == workload.history_turns and turn.HasField("routing_ms")]
    if routed:
        found.routing_ms.CopyFrom(percentiles([turn.routing_ms for turn in routed]))
    if counts := [turn.routing_tokens for turn in routed if turn.routing_tokens]:
        found.routing_tokens = statistics.median(counts)
    return found


def remarks(record: Record, evidence: Evidence) -> Iterator[str]:
    """Yield what the agent costs at the claimed tier, or at the first that was measured, and what would cost less."""
    measured = [tier for tier in record.tiers if tier.HasField("agent")]
    if not measured:
        return
    tier = next((tier for tier in measured if tier.tokens == claim_of(record)), measured[0])
    agent = tier.agent
    whose = "The stock agent's" if agent.stock else "The agent's"
    yield (
        f"{whose} instructions and {agent.tools} tools take {agent.fixed_tokens} tokens of every request, "
        f"{agent.tool_tokens} of them for the tools. At {format_tokens(tier.tokens)} that leaves {agent.free_tokens} "
        "for your code and conversation."
    )
    if agent.routing_ms.count:
        size = f" of {agent.routing_tokens:.0f} tokens" if agent.routing_tokens else ""
        took = format_ms(agent.routing_ms.p50)
        yield f"At {format_tokens(tier.tokens)} a new request first waits {took} for a routing call{size}."
    yield from (cause for cause in _slow_habits(evidence) if cause not in record.obstacle)


def causes(tier: TierResult, evidence: Evidence) -> list[str]:
    """Return a sentence for each way in which the agent itself has a part in stopping this tier."""
    if not _through_agent(evidence.samples):
        return []
    stopping = {gate.gate for gate in tier.gates if gate.code} | set(tier.failed_gates)
    found = []
    if stopping.intersection(_WAITING_GATES):
        found += _slow_habits(evidence) or _routing_share(tier, evidence)
    if "quality" in stopping and (called := sum(1 for turn in evidence.at(tier.tokens, PROBE) if turn.agent.calls)):
        found.append(f"The model answered {called} probes with a tool call, although it was told to use none.")
    return found


def _through_agent(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.HasField("agent")]


def _slow_habits(evidence: Evidence) -> list[str]:
    """Return what contenox does that makes every tier slower. Any tier may show it, since a late turn has no counts."""
    steps = [sample for sample in _through_agent(evidence.samples) if sample.kind == WARM]
    found = []
    # The order is random, so it often repeats by chance.
    if any(sample.agent.tools_reordered for sample in evidence.samples):
        found.append(
            "contenox often sends its tools in another order, and the backend then has to read the session again; "
            "contenox v1.0.0 keeps their order."
        )
    elif _most(_lost_cache(evidence, _routed_again(evidence))) and not _most(_lost_cache(evidence, steps)):
        found.append(
            "The agent's routing call evicts the backend's only cache, so the session is read again for every "
            "request; give the backend a second slot or a cache in host memory, or use an agent without routing, "
            f"{_LEAN}."
        )
    if _most([step.agent.unstreamed for step in steps]):
        found.append("contenox shows nothing of an answer until it is complete; contenox v1.0.0 streams it.")
    return found


def _routed_again(evidence: Evidence) -> list[Sample]:
    """Return the turns that came after a routing call, in a session that the backend had read before."""
    turns = [sample for sample in evidence.samples if sample.kind in (HISTORY, PRIME) and not sample.fresh_nonce]
    return [turn for turn in turns if turn.HasField("routing_ms")]


def _lost_cache(evidence: Evidence, turns: Sequence[Sample]) -> list[bool]:
    """Return whether each turn lost nearly all of its context, for those that show it."""
    losses = [cache_use(evidence, turn.tier_tokens).loss(turn) for turn in turns if completed(turn)]
    return [loss.is_nearly_all for loss in losses if loss]


def _routing_share(tier: TierResult, evidence: Evidence) -> list[str]:
    """Say so if routing is a large part of the longest waits in a climb that was stopped."""
    for kind, climb in ((HISTORY, tier.warm), (COLD, tier.cold)):
        routed = [turn for turn in evidence.at(tier.tokens, kind) if turn.HasField("routing_ms")]
        if climb.verdict == PASS or not routed:
            continue
        slowest = max(routed, key=lambda turn: turn.first_output_ms or turn.turn_ms)
        if slowest.routing_ms > _LARGE_SHARE * (slowest.first_output_ms or slowest.turn_ms):
            took = format_ms(slowest.routing_ms)
            return [f"The agent's routing call took {took} of the longest wait; use an agent without one, {_LEAN}."]
    return []


def _most(answers: Sequence[bool]) -> bool:
    return 2 * sum(answers) > len(answers)
