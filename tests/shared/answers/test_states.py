"""An answer as its record ages or ends."""

import math
from datetime import UTC, datetime, timedelta

import pytest

from ctxcert.answers import states
from ctxcert.text.times import stamp
from ctxcert.v1 import answer_pb2 as pb
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_pb2 import STATUS_EXPIRED, STATUS_VALID

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def certified(expires_at=NOW):
    return Answer(
        state=pb.STATE_CERTIFIED,
        status=STATUS_VALID,
        sequence=7,
        certified_context=8192,
        fits_context=8192,
        warm={"turn_ms": {"count": 1}},
        expires_at=stamp(expires_at),
    )


def test_an_answer_loses_its_figures_at_the_moment_of_expiry():
    answer = certified()

    assert states.as_of(answer, NOW - timedelta(microseconds=1)) is answer
    assert states.as_of(answer, NOW) == Answer(
        state=pb.STATE_EXPIRED,
        status=STATUS_EXPIRED,
        sequence=7,
        reason="Certificate 7 expired at 2030-01-01 00:00 UTC.",
        expires_at=stamp(NOW),
    )
    assert answer == certified()
    assert states.lapses_at(answer) == NOW.timestamp()


def test_a_failure_expires_too():
    assert states.as_of(Answer(state=pb.STATE_FAILED, expires_at=stamp(NOW)), NOW).state == pb.STATE_EXPIRED


def test_a_figure_that_was_carried_over_ends_with_its_record():
    carried = states.stale(certified(), "the cell changed")
    carried.provisional_context = 8192

    later = states.as_of(carried, NOW)

    assert (later.state, later.provisional_context) == (pb.STATE_STALE, 0)
    assert later.reason == "Certificate 7 is stale: the cell changed"


@pytest.mark.parametrize("answer", [states.never_measured(), states.stale(certified(), "why")])
def test_time_does_not_change_an_answer_that_gives_nothing(answer):
    assert states.as_of(answer, NOW) is answer
    assert states.lapses_at(answer) == math.inf


def test_a_revoked_answer_does_not_become_stale():
    revoked = states.voided(certified(), pb.STATE_REVOKED, "An admin did it.")

    assert states.stale(revoked, "the cell changed") == revoked


def test_the_next_lapse_is_the_nearest_that_is_still_ahead():
    over = [certified(NOW), states.never_measured()]
    ahead = [certified(NOW + timedelta(seconds=seconds)) for seconds in (60, 10)]

    assert states.seconds_to_next_lapse(over, NOW) is None
    assert 10 < states.seconds_to_next_lapse(over + ahead, NOW) < 11
