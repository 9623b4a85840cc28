"""The table of gates. No column has a default, so a new gate has to answer them all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ctxcert_aggregator.judge.evidence import Climb
from ctxcert_aggregator.judge.gates import (
    agent_room,
    answers,
    clamp,
    decode_bound,
    fallback,
    fit,
    latency,
    load,
    pooled_quality,
    spot_checks,
    stability,
    stalls,
    tool_calls,
    users,
    warm_state,
)
from ctxcert_aggregator.judge.samples.scoring import TimeFigure
from ctxcert_aggregator.judge.tier import Finding, Tier
from ctxcert_aggregator.judge.turn_kinds import COLD, HISTORY, TIMED, WARM, WARM_AFTER_COLD, WARM_BEFORE_COLD, Kind


@dataclass(frozen=True, kw_only=True)
class Gate:
    name: str  # as records give it
    problem: str  # what a failure means, in plain words; it follows "2k failed:" in the verdict
    check: Callable[[Tier], Finding | None]  # None when it does not apply, or has nothing to say
    stops: Climb
    # Restarting the backend may fix it without changing the cell, so a fleet tries again if the first tier fails it.
    retried: bool
    # No budget has a part in it, so a failure also ends the cell's records under other profiles.
    disproves_other_profiles: bool


_LATENCY_PROBLEMS = {
    TimeFigure.FIRST_OUTPUT: "answers started too late",
    TimeFigure.DECODE: "answers were written too slowly",
    TimeFigure.TURN: "answers took too long to finish",
}


def _latency_gates(kind: Kind) -> list[Gate]:
    """Return a timed kind's rows: `first_output`, `decode` and `turn`."""
    return [
        Gate(
            name=figure.value,
            problem=_LATENCY_PROBLEMS[figure],
            check=partial(latency.check, kind=kind, figure=figure),
            stops=TIMED[kind].climb,
            retried=False,
            disproves_other_profiles=False,
        )
        for figure in TimeFigure
    ]


def _spot_check_gate(climb: Climb) -> Gate:
    check = partial(spot_checks.check, climb=climb)
    return Gate(
        name="spot_checks",
        problem="the server was too slow at some times of the day",
        check=check,
        stops=climb,
        retried=False,
        disproves_other_profiles=False,
    )


def _stall_gates() -> list[Gate]:
    """Return the rows of `stalls`: small turns stand in for cold ones, and probes for those of each climb."""
    checks: list[tuple[Callable[[Tier], Finding | None], Climb]] = [
        (stalls.small_turns, Climb.COLD),
        (partial(stalls.probes, climb=Climb.COLD), Climb.COLD),
        (partial(stalls.probes, climb=Climb.WARM), Climb.WARM),
    ]
    return [
        Gate(
            name="stalls",
            problem="the server paused too often",
            check=check,
            stops=stops,
            retried=False,
            disproves_other_profiles=False,
        )
        for check, stops in checks
    ]


# In the order in which their evidence is gathered: cheap and decisive first. A name may stand in several rows, and
# then fails when any of them does.
GATES = (
    Gate(
        name="fit",
        problem="it does not fit in memory",
        check=fit.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=True,
    ),
    Gate(
        name="decode_bound",
        problem="the memory is too slow for this model",
        check=decode_bound.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
    Gate(
        name="fallback",
        problem="the model is not on the expected device",
        check=fallback.check,
        stops=Climb.BOTH,
        retried=True,
        disproves_other_profiles=True,
    ),
    Gate(
        name="clamp",
        problem="the server's context window is too small",
        check=clamp.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=True,
    ),
    Gate(
        name="users",
        problem="the server does not take that many users at once",
        check=users.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=True,
    ),
    Gate(
        name="isolation",
        problem="one user got another user's data",
        check=users.isolation,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=True,
    ),
    Gate(
        name="agent_room",
        problem="the agent's session did not reach the server in full",
        check=agent_room.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
    Gate(
        name="stability",
        problem="the server was not stable",
        check=stability.check,
        stops=Climb.BOTH,
        retried=True,
        disproves_other_profiles=True,
    ),
    # Before the budgets, since a load is then also the reason why they are missed.
    Gate(
        name="warm_state",
        problem="the model did not stay loaded",
        check=warm_state.stays_loaded,
        stops=Climb.WARM,
        retried=False,
        disproves_other_profiles=False,
    ),
    *_latency_gates(COLD),
    *_latency_gates(WARM),
    Gate(
        name="stability",
        problem="the server became slower over time",
        check=stability.threat_to_budget,
        stops=Climb.WARM,
        retried=True,
        disproves_other_profiles=False,
    ),
    Gate(
        name="warm_state",
        problem="the server reused too little of its prompt cache",
        check=warm_state.reuse,
        stops=Climb.WARM,
        retried=False,
        disproves_other_profiles=False,
    ),
    *_latency_gates(WARM_BEFORE_COLD),
    *_latency_gates(WARM_AFTER_COLD),
    # Before the conversations, which take longer and leave another context in the cache.
    Gate(
        name="tool_calls",
        problem="too many tool calls were wrong",
        check=tool_calls.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
    Gate(
        name="tool_calls",
        problem="too many of one user's tool calls were wrong",
        check=users.tool_calls_of_each,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
    *_latency_gates(HISTORY),
    _spot_check_gate(Climb.COLD),
    _spot_check_gate(Climb.WARM),
    *_stall_gates(),
    Gate(
        name="quality",
        problem="too many answers were unusable",
        check=answers.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
    Gate(
        name="quality",
        problem="the model gave too many wrong answers",
        check=pooled_quality.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
    Gate(
        name="quality",
        problem="one user got too many wrong answers",
        check=users.probes_of_each,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
    Gate(
        name="warm_state",
        problem="the server answered from an outdated cache",
        check=warm_state.edit,
        stops=Climb.WARM,
        retried=False,
        disproves_other_profiles=False,
    ),
    Gate(
        name="load",
        problem="the server was not under load for long enough",
        check=load.check,
        stops=Climb.BOTH,
        retried=False,
        disproves_other_profiles=False,
    ),
)
