"""The rows follow the judge's table of turn kinds."""

from dataclasses import replace

from ctxcert.v1.policy_pb2 import Budget
from ctxcert.v1.record_pb2 import VERDICT_FAIL, VERDICT_INCONCLUSIVE, Latency, Percentiles, TierResult
from ctxcert_aggregator.report import figures, rows
from tests.support.simulator import agentic


def test_every_kind_of_turn_that_a_tier_can_hold_gets_a_row():
    names = [field.name for field in TierResult.DESCRIPTOR.fields if field.message_type == Latency.DESCRIPTOR]
    tier = TierResult(tokens=4096, **{name: Latency(hits=2, misses=1) for name in names})

    assert {row.turns: row.missed for row in rows.tier_rows(tier, agentic())} == dict.fromkeys(names, "1/3")


def test_a_kind_of_turn_gets_a_budget_row_only_if_its_budgets_are_its_own(monkeypatch):
    assert "history" not in [row.turns for row in rows.budget_rows(agentic())]

    history = figures.TIMED_TURNS["history"]
    timing = replace(history.timing, budget=lambda profile: Budget(first_output_ms=7000, turn_ms=9000))
    monkeypatch.setitem(figures.TIMED_TURNS, "history", history._replace(timing=timing))

    limits = {row.turns: row.limits for row in rows.budget_rows(agentic())}
    first_output, _, turn = limits["history"]
    assert (first_output, turn) == ("7 s", "9 s")


def verdicts(gates, verdict=VERDICT_FAIL, **latencies):
    """Return the verdict on the warm and the history row of a tier whose warm climb these gates stopped."""
    turns = {"warm": Latency(hits=2), "history": Latency(hits=2)} | latencies
    tier = TierResult(tokens=4096, **turns)
    tier.warm.verdict = tier.history.verdict = verdict
    for name, code in gates.items():
        tier.gates.add(gate=name, verdict=verdict, code=code, stops_warm=True)
    return [(row.verdict, row.verdict_text) for row in rows.tier_rows(tier, agentic())]


def late(figure, **percentiles):
    return Latency(hits=1, misses=1, **{figure: Percentiles(count=2, **percentiles)})


def test_a_failure_stands_on_the_row_of_the_turns_that_were_late():
    history = late("first_output_ms", p95=1e6)

    assert verdicts({"first_output": ""}, history=history) == [
        (None, "see history"),
        (VERDICT_FAIL, "fail: first_output"),
    ]
    assert verdicts({"first_output": ""}, warm=history) == [(VERDICT_FAIL, "fail: first_output"), (None, "")]


def test_each_row_names_only_its_own_gates():
    both = verdicts(
        {"first_output": "", "turn": "", "quality": ""},
        warm=late("turn_ms", p95=1e6),
        history=late("first_output_ms", p95=1e6),
    )

    assert [text for _, text in both] == ["fail: turn, quality", "fail: first_output"]


def test_misses_decide_where_no_p95_is_over_its_budget():
    found = verdicts({"turn": ""}, history=late("turn_ms", p95=1))

    assert [text for _, text in found] == ["see history", "fail: turn"]


def test_too_close_stands_on_the_row_whose_bound_is_over_the_budget():
    history = Latency(hits=9, turn_ms=Percentiles(count=9, p95=1, p95_bound=1e6))

    found = verdicts({"turn": "too_close"}, VERDICT_INCONCLUSIVE, history=history)

    assert [text for _, text in found] == ["see history", "too close to the budget: turn"]
