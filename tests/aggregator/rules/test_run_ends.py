"""What the end of a run says about its samples."""

import pytest

from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import TURN_KIND_COLD, TURN_KIND_LOAD, TURN_KIND_PRIME, Sample
from ctxcert_aggregator.rules.run_ends import as_stored, made_progress, voids_samples


@pytest.mark.parametrize(("stored", "void"), [(2, True), (3, False)])
def test_a_run_is_void_if_a_sample_is_missing(stored, void):
    assert voids_samples(as_stored(RunEnd(run_id="run", sample_count=3), stored)) == void


def test_preparation_and_disturbed_turns_are_no_progress():
    samples = [Sample(kind=TURN_KIND_LOAD), Sample(kind=TURN_KIND_PRIME), Sample(kind=TURN_KIND_COLD, disturbance="x")]

    assert not made_progress(samples)
    assert made_progress([*samples, Sample(kind=TURN_KIND_COLD)])
