"""The rows follow the judge's table of turn kinds."""

from dataclasses import replace

from ctxcert.v1.policy_pb2 import Budget
from ctxcert.v1.record_pb2 import Latency, TierResult
from ctxcert_aggregator.report import figures, rows
from tests.support.simulator import agentic


def test_every_kind_of_turn_that_a_tier_can_hold_gets_a_row():
    names = [field.name for field in TierResult.DESCRIPTOR.fields if field.message_type == Latency.DESCRIPTOR]
    tier = TierResult(tokens=4096, **{name: Latency(hits=2, misses=1) for name in names})

    assert {row.turns: row.missed for row in rows.tier_rows(tier)} == dict.fromkeys(names, "1/3")


def test_a_kind_of_turn_gets_a_budget_row_only_if_its_budgets_are_its_own(monkeypatch):
    assert "history" not in [row.turns for row in rows.budget_rows(agentic())]

    history = figures.TIMED_TURNS["history"]
    timing = replace(history.timing, budget=lambda profile: Budget(first_output_ms=7000, turn_ms=9000))
    monkeypatch.setitem(figures.TIMED_TURNS, "history", history._replace(timing=timing))

    limits = {row.turns: row.limits for row in rows.budget_rows(agentic())}
    first_output, _, turn = limits["history"]
    assert (first_output, turn) == ("7 s", "9 s")
