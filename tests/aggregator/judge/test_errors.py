"""Turns that fail or hang, restarts, and errors that outlast a retry."""

import itertools

import pytest

from ctxcert.answers.lifecycle import claim_of
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.judge.samples.earlier_errors import summarise
from ctxcert_aggregator.judge.turn_kinds import COLD, HISTORY, LOAD, NEW_SESSION, PRIME, PROBE, SMALL, WARM
from tests.support.simulator import agentic, judge
from tests.support.unsteady import POISONED, RESTARTED, Node, fail, failing

QUICK = (LEVEL_QUICK,)


def at(tier, kind, numbers, error=POISONED):
    """Return a change that fails the turns with these numbers, among those of one kind at one tier."""
    counter = itertools.count()

    def change(sample):
        if (sample.tier_tokens, sample.kind, sample.short_context) == (tier, kind, False) and next(counter) in numbers:
            fail(sample, error)

    return change


def said(record, index=0):
    return next(gate.sentence for gate in record.tiers[index].gates if gate.gate == "stability")


@pytest.mark.parametrize("kind", [LOAD, COLD, WARM, NEW_SESSION, HISTORY, PROBE], ids=pb.TurnKind.Name)
def test_one_restart_has_the_turn_tried_again_and_a_second_fails_the_tier(kind):
    once = Node(agentic(2)).measure(at(8192, kind, {0}, RESTARTED), QUICK)
    twice = judge(Node(agentic(2)).measure(at(8192, kind, {0, 1}, RESTARTED), QUICK))

    assert (judge(once).provisional_context, dict(judge(once).tiers[1].errors)) == (8192, {"backend": 1})
    assert "counted as a restart" in said(judge(once), 1)
    assert (twice.provisional_context, list(twice.tiers[1].failed_gates)) == (4096, ["stability"])


def test_a_gateway_s_error_pages_are_not_dropped():
    page = pb.Error(kind=pb.ERROR_KIND_UNREACHABLE, message="the server answered with an HTML page (HTTP 504)")

    once = judge(Node(agentic(1)).measure(at(4096, WARM, {1}, page), QUICK))
    twice = judge(Node(agentic(1)).measure(at(4096, WARM, {10, 40}, page)))

    assert once.provisional_context == 4096
    assert (twice.certified_context, list(twice.tiers[0].failed_gates)) == (0, ["stability"])
    assert "HTTP 504" in twice.obstacle


def test_a_backend_that_is_away_when_runs_begin_fails_no_tier():
    away = pb.Error(kind=pb.ERROR_KIND_UNREACHABLE, message="cannot connect")

    record = judge(Node(agentic(2)).measure(at(8192, LOAD, {0, 1}, away), QUICK))

    assert record.provisional_context == 8192


@pytest.mark.parametrize(
    "trouble",
    [
        lambda sample: fail(sample, pb.Error(kind=pb.ERROR_KIND_OUT_OF_MEMORY, message="out of memory")),
        lambda sample: sample.reading.devices.add(id="0", uncorrectable_errors=2),
    ],
    ids=["memory", "device"],
)
def test_trouble_in_one_small_turn_is_held_against_the_cell(trouble):
    numbers = itertools.count()

    def change(sample):
        if sample.kind == SMALL and next(numbers) == 1:
            trouble(sample)

    record = judge(Node(agentic(1)).measure(change))

    assert (record.certified_context, list(record.tiers[0].failed_gates)) == (0, ["stability"])


def test_a_backend_that_dies_again_in_the_next_series_fails():
    node = Node(agentic(1))
    node.measure(at(4096, WARM, {0}, RESTARTED), QUICK)
    del node.series[0][3:]  # it did not come back, and its next life gets a new series

    record = judge(node.measure(at(4096, WARM, {0}, RESTARTED), QUICK))

    assert "It had gone away there before" in record.summary


@pytest.mark.long
def test_a_restart_in_every_renewal_costs_nothing():
    node = Node(agentic(1, quality=False))

    records = [judge(node.measure(at(4096, WARM, {5}, RESTARTED))) for _ in range(3)]

    assert [(claim_of(record), list(record.earlier_errors)) for record in records] == [(4096, [])] * 3


@pytest.mark.parametrize(("errors", "turns"), [(1, 300), pytest.param(9, 900, marks=pytest.mark.long)])
def test_a_repaired_cell_outweighs_its_errors_once(errors, turns):
    node = Node(agentic(1, quality=False))
    for _ in range(errors):
        node.measure(at(4096, COLD, {0}), QUICK)

    repaired = node.measure(levels=QUICK)
    later = node.measure(levels=QUICK)

    assert judge(repaired).provisional_context == judge(later).provisional_context == 4096
    assert turns <= len(repaired.samples) < turns + 50
    assert len(later.samples) < 20
    assert f"outweighed the cell's earlier errors ({errors})" in said(judge(repaired))


@pytest.mark.long
def test_errors_count_at_their_tier_and_above_but_not_below():
    node = Node(agentic(2, quality=False))
    node.measure(at(8192, WARM, {0}), QUICK)
    higher = Node(agentic(3, quality=False), series=list(node.series), seconds=node.seconds)
    del higher.profile.tiers[:2]

    again = node.measure(levels=QUICK)

    assert len(again.at(4096)) < 20 < 300 <= len(again.at(8192))
    assert len(higher.measure(levels=QUICK).at(16384)) >= 300


def test_clean_turns_from_before_an_error_do_not_outweigh_it():
    node = Node(agentic(1, quality=False))
    node.measure()
    node.measure(at(4096, WARM, {2}, pb.Error(kind=pb.ERROR_KIND_OUT_OF_MEMORY, message="no memory")), QUICK)

    [errors] = summarise(node.series)

    assert (errors.tier_tokens, errors.count, errors.clean_turns) == (4096, 1, 0)
    assert errors.last == "A warm turn at 4k failed: no memory."


def test_a_turn_that_timed_out_is_a_hang_only_if_its_like_was_served():
    def timing_out(*kinds):
        samples = [pb.Sample(tier_tokens=4096, kind=LOAD, ending=pb.ENDING_STOP)]
        for kind, ending in kinds:
            samples.append(pb.Sample(tier_tokens=4096, kind=kind, ending=ending, turn_ms=9000))
        return [errors.last for errors in summarise([samples])]

    served, cancelled = pb.ENDING_LENGTH, pb.ENDING_CANCELLED

    assert timing_out((COLD, cancelled), (PRIME, cancelled)) == []  # the model may only be slow
    assert timing_out((LOAD, cancelled), (LOAD, cancelled)) == []
    assert timing_out((COLD, served), (WARM, cancelled), (PRIME, served)) == []
    assert timing_out((COLD, served), (PROBE, cancelled)) == ["A probe turn at 4k hung, and was given up after 9 s."]
    assert timing_out((COLD, cancelled), (LOAD, cancelled)) == ["A cold turn at 4k hung, and was given up after 9 s."]


@pytest.mark.long
@pytest.mark.parametrize(("error", "most"), [(POISONED, 3), (RESTARTED, 8)], ids=["errors", "crashes"])
def test_retries_do_not_certify_a_cell_that_fails_one_turn_in_a_hundred(error, most):
    passed = [Node(agentic(1)).is_ever_certified(failing(0.01, seed, error), tries=10) for seed in range(20)]

    assert sum(passed) <= most
