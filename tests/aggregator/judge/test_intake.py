"""A cell's id is checked by the version of the rule that made it."""

import pytest

from ctxcert import facts
from ctxcert.v1.agent_service_pb2 import Inventory
from ctxcert_aggregator.judge import intake
from tests.support.simulator import known_cell


def refusal(cell, cell_id):
    cell.id = cell_id
    return intake.problem_with_inventory(Inventory(backends=[{"cells": [{"cell": cell}]}]))


@pytest.fixture
def second_version(monkeypatch):
    """Makes the bandwidth part of the id, as a later release might."""
    monkeypatch.setitem(facts.FACTS, "memory_bandwidth_gb_s", facts.FactSpec(float, required=True, in_id_since=2))
    monkeypatch.setattr(intake, "CELL_ID_VERSION", 2)


def test_an_older_agents_id_is_still_taken_once_the_version_has_risen(request):
    cell = known_cell()
    older_id = facts.cell_id(cell)
    request.getfixturevalue("second_version")
    newer_id = facts.cell_id(cell, 2)

    assert older_id.removeprefix("c1-") != newer_id.removeprefix("c2-")
    assert refusal(cell, older_id) is None
    assert refusal(cell, newer_id) is None


def test_an_id_is_not_taken_under_another_versions_name(second_version):
    cell = known_cell()

    assert "does not follow from its facts" in refusal(cell, facts.cell_id(cell, 1).replace("c1-", "c2-"))


def test_an_id_of_a_newer_version_asks_for_a_newer_aggregator():
    cell = known_cell()

    assert "version 2 of cell ids; upgrade the aggregator" in refusal(cell, facts.cell_id(cell, 2))


@pytest.mark.parametrize("cell_id", ["", "cell", "c0-00", "c1-00", "c" + "9" * 5000 + "-00"], ids=lambda text: text[:8])
def test_anything_else_is_no_id(cell_id):
    assert "does not follow from its facts" in refusal(known_cell(), cell_id)
