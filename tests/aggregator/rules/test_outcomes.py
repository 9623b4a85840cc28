"""What a ladder's result means for its job."""

import pytest

from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.rules import outcomes


@pytest.mark.parametrize(
    ("context", "failed", "retry"),
    [(1024, [], False), (0, ["decode"], False), (0, ["fallback"], True), (0, [], True)],
)
def test_only_a_result_that_may_be_different_next_time_is_tried_again(context, failed, retry):
    assert outcomes.deserves_retry(Record(provisional_context=context, tiers=[{"failed_gates": failed}])) == retry
