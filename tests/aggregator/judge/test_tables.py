"""The tables of gates and of turn kinds are whole, and they alone decide."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert.v1.record_pb2 import TierResult
from ctxcert_agent.backends.registry import BACKENDS
from ctxcert_aggregator import judge as judge_package
from ctxcert_aggregator.judge.climb import ladder
from ctxcert_aggregator.judge.evidence import FAIL, PASS, Climb
from ctxcert_aggregator.judge.gates.table import GATES, Gate
from ctxcert_aggregator.judge.maths.counting import Strictness
from ctxcert_aggregator.judge.samples.scoring import TimeFigure, limits
from ctxcert_aggregator.judge.tier import Finding
from ctxcert_aggregator.judge.turn_kinds import TIMED, TURN_KINDS
from ctxcert_aggregator.rules import outcomes
from tests.support.simulator import Model, agentic, judge, measure

JUDGE = Path(judge_package.__file__).parent


def test_every_kind_of_turn_in_the_proto_has_a_row():
    assert set(TURN_KINDS) == set(pb.TurnKind.values()) - {pb.TURN_KIND_UNSPECIFIED}


@pytest.mark.parametrize("kind", TIMED, ids=pb.TurnKind.Name)
def test_every_timed_kind_has_its_gates_and_its_rules(kind):
    timing = TIMED[kind]
    gated = [gate.name for gate in GATES if getattr(gate.check, "keywords", {}).get("kind") == kind]

    assert gated == list(TimeFigure)
    assert set(timing.rules) == set(Strictness)
    assert TURN_KINDS[kind].reused_share is not None
    assert timing.record_field in (None, *TierResult.DESCRIPTOR.fields_by_name)


def test_a_kind_without_budgets_is_not_given_the_warm_ones():
    with pytest.raises(KeyError):
        limits(agentic(), pb.TURN_KIND_PROBE)


def test_a_timed_kind_that_a_profile_does_not_assign_is_neither_asked_for_nor_missed(monkeypatch):
    never = replace(TURN_KINDS[pb.TURN_KIND_HISTORY], is_assigned=lambda profile: False)
    monkeypatch.setitem(TURN_KINDS, pb.TURN_KIND_HISTORY, never)

    evidence = measure(Model(), agentic(1))

    assert evidence.at(4096, pb.TURN_KIND_HISTORY) == []
    assert judge(evidence).certified_context == 4096


def test_every_gate_module_is_in_the_table():
    listed = {getattr(gate.check, "func", gate.check).__module__.rpartition(".")[2] for gate in GATES}

    listed.add("quality")  # its row goes through pooled_quality
    assert listed == {path.stem for path in (JUDGE / "gates").glob("*.py")} - {"__init__", "table"}


def test_the_judge_names_no_backend():
    source = "\n".join(path.read_text() for path in JUDGE.rglob("*.py"))

    assert [name for name in BACKENDS if re.search(rf"\b{name}\b", source, re.IGNORECASE)] == []
    assert '"backend")' not in source


def with_gate(monkeypatch, fails_from, **columns):
    """Return a sound ladder's evidence, judged with one more row in the table of gates."""

    def check(tier):
        return Finding(FAIL, "Too loud.") if tier.tokens >= fails_from else Finding(PASS, "Quiet.")

    gates = (*GATES, Gate(name="noise", problem="it was noisy", check=check, **columns))
    monkeypatch.setattr(ladder, "GATES", gates)
    monkeypatch.setattr(outcomes, "GATES", gates)
    return measure(Model(), agentic(2, quality=False), level=LEVEL_QUICK)


@pytest.mark.parametrize(
    ("stops", "cold", "warm"), [(Climb.COLD, 4096, 8192), (Climb.WARM, 8192, 4096), (Climb.BOTH, 4096, 4096)]
)
def test_a_gate_stops_the_climbs_that_its_row_names(monkeypatch, stops, cold, warm):
    record = judge(with_gate(monkeypatch, 8192, stops=stops, retried=False, disproves_other_profiles=False))

    assert (record.cold_context, record.warm_context) == (cold, warm)
    assert record.obstacle == "8k failed: it was noisy (gate noise). Too loud."


@pytest.mark.parametrize("retried", [True, False])
@pytest.mark.parametrize("disproves", [True, False])
def test_a_gates_row_says_what_its_failure_means_to_a_fleet(monkeypatch, retried, disproves):
    evidence = with_gate(monkeypatch, 4096, stops=Climb.BOTH, retried=retried, disproves_other_profiles=disproves)

    assert outcomes.deserves_retry(judge(evidence)) == retried
    assert outcomes.lowest_fault(ladder.climb_ladder(evidence)) == (
        (4096, "at 4k, it was noisy (gate noise). Too loud.") if disproves else None
    )
