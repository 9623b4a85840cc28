"""A moment and a job for the tests of the rules."""

from datetime import UTC, datetime

from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert_aggregator.rules.jobs import NEW
from ctxcert_aggregator.rules.queue import Job

NOW = datetime(2027, 1, 4, 12, tzinfo=UTC)  # a Monday


def job(node, **changes):
    """Return a job that is ready to run. Its id is its node's name."""
    usual = {
        "id": node,
        "node": node,
        "cell_id": "cell",
        "model": "m",
        "profile_name": "p",
        "level": LEVEL_QUICK,
        "cause": NEW,
        "queued": NOW,
        "not_before": NOW,
    }
    return Job(**usual | changes)
