"""What a record claims, when it expires, and which old record speaks for a changed cell."""

from datetime import UTC, datetime, timedelta

import pytest

from ctxcert import facts
from ctxcert.answers import lifecycle
from ctxcert.text.times import stamp
from ctxcert.v1 import certificate_pb2 as pb
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_BACKEND

NOW = datetime(2030, 1, 1, tzinfo=UTC)
TICK = timedelta(microseconds=1)


def cell(**changed):
    values = {"backend": "vllm", "model_name": "m", "model_digest": "sha256:00", "driver_version": "1"} | changed
    made = Cell(facts=facts.known(FACT_SOURCE_BACKEND, **values))
    made.id = facts.cell_id(made)
    return made


def test_a_claim_may_be_certified_or_provisional():
    assert lifecycle.claim_of(Answer(certified_context=8192)) == 8192
    assert lifecycle.claim_of(Answer(provisional_context=4096)) == 4096
    assert lifecycle.claim_of(Answer(fits_context=8192)) == 0


@pytest.mark.parametrize("expires_at", [NOW, stamp(NOW)], ids=["datetime", "timestamp"])
def test_a_record_has_expired_at_the_very_moment(expires_at):
    assert not lifecycle.has_expired(expires_at, NOW - TICK)
    assert lifecycle.has_expired(expires_at, NOW)


@pytest.mark.parametrize(
    ("stored", "afterwards"),
    [
        (pb.STATUS_VALID, pb.STATUS_EXPIRED),
        (pb.STATUS_UNSPECIFIED, pb.STATUS_EXPIRED),
        (pb.STATUS_STALE, pb.STATUS_STALE),
        (pb.STATUS_REVOKED, pb.STATUS_REVOKED),
        (pb.STATUS_SUPERSEDED, pb.STATUS_SUPERSEDED),
    ],
)
def test_only_a_record_that_has_not_ended_expires(stored, afterwards):
    assert lifecycle.status_at(stored, NOW, NOW - TICK) == stored
    assert lifecycle.status_at(stored, NOW, NOW) == afterwards


@pytest.mark.parametrize(
    ("change", "same_key", "replaces", "carried"),
    [
        ({}, True, False, 0),
        ({"driver_version": "2"}, True, True, 8192),
        ({"driver_version": "2", "backend_version": "2"}, True, True, 8192),
        ({"driver_version": "2", "slots": 4}, True, True, 0),
        ({"model_digest": "sha256:ff"}, False, True, 0),
        ({"model_name": "other"}, False, False, 0),
        ({"backend": "ollama"}, False, False, 0),
    ],
)
def test_what_a_change_does_to_the_earlier_cell(change, same_key, replaces, carried):
    before = cell()
    after = cell(**change)

    assert (lifecycle.model_key(after.facts) == lifecycle.model_key(before.facts)) == same_key
    assert lifecycle.replaces(after, before) == replaces
    assert lifecycle.carried_over(8192, before, after) == carried


def test_only_the_last_record_speaks_and_only_for_one_cell():
    """Otherwise a twin would take a record that was revoked, and an older, larger claim would come back."""
    found = lifecycle.find_predecessors({"a": "m", "b": "m", "c": "m"}, (), [("m", "old"), ("m", "new")])

    assert (found.predecessors, found.gone) == ({"a": "new"}, [])


def test_a_measured_cell_leaves_the_record_to_its_twin():
    found = lifecycle.find_predecessors({"a": "m", "b": "m"}, {"a"}, [("m", "old")])

    assert found.predecessors == {"b": "old"}


def test_gone_holds_the_last_record_of_each_model_that_no_cell_serves():
    found = lifecycle.find_predecessors({"a": "m"}, {"a"}, [("x", "old x"), ("m", "old m"), ("x", "new x")])

    assert (found.predecessors, found.gone) == ({}, ["new x"])
