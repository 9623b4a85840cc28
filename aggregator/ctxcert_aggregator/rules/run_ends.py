"""What the end of a run says about its samples."""

from collections.abc import Iterable

from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_CELL_CHANGED, Error, Sample
from ctxcert_aggregator.judge.turn_kinds import TURN_KINDS


def as_stored(end: RunEnd, stored_samples: int) -> RunEnd:
    """Return the end to store. If samples are missing, it is one that voids the run."""
    if stored_samples >= end.sample_count:
        return end
    message = f"only {stored_samples} of the run's {end.sample_count} samples could be stored"
    error = Error(kind=ERROR_KIND_CELL_CHANGED, message=message)
    return RunEnd(run_id=end.run_id, sample_count=end.sample_count, error=error)


def voids_samples(end: RunEnd) -> bool:
    """Return whether the run's samples count for nothing."""
    return end.error.kind == ERROR_KIND_CELL_CHANGED


def made_progress(samples: Iterable[Sample]) -> bool:
    """Return whether a run measured anything: a turn that is more than preparation, and that nobody disturbed."""
    return any(not TURN_KINDS[sample.kind].only_prepares and not sample.disturbance for sample in samples)
