"""When to stop trying: a step that gets nowhere, or a backend that cannot be measured at all."""

import itertools

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.run_pb2 import Run
from ctxcert_aggregator.judge.evidence import Evidence, Need, PastRun

_TRIES = 3
_FINAL = (pb.ERROR_KIND_SETUP, pb.ERROR_KIND_CELL_CHANGED, pb.ERROR_KIND_UNSUPPORTED)
_PASSING = (pb.ERROR_KIND_BUSY, pb.ERROR_KIND_UNREACHABLE)


def _this_job(evidence: Evidence) -> list[PastRun]:
    return [past for past in evidence.runs if not past.earlier_job]


def failed_in_a_row(evidence: Evidence) -> int:
    """How many of the latest runs ended in an error that no gate holds against a tier."""
    judged = {sample.run_id for sample in evidence.samples if sample.error.kind not in (0, *_PASSING)}
    latest = reversed(_this_job(evidence))
    return len(list(itertools.takewhile(lambda past: past.error and past.run.id not in judged, latest)))


def interruption(evidence: Evidence) -> pb.Error | None:
    runs = _this_job(evidence)
    error = runs[-1].error if runs else None
    if error is None:
        return None
    tries = 2 if error.kind == pb.ERROR_KIND_TIMEOUT else _TRIES
    return error if error.kind in _FINAL or failed_in_a_row(evidence) >= tries else None


def tries_of(evidence: Evidence, tier: int, need: Need) -> list[PastRun]:
    """This job's runs that were to meet the need, and have not brought it any closer."""
    return [
        past
        for past in _this_job(evidence)
        if past.run.short_context == need.short_context
        and (need.short_context or past.run.tier_tokens == tier)
        and any(
            step.kind == need.step.kind and step.evidence_before >= need.step.evidence_before for step in past.run.steps
        )
        and _got_to(evidence, past.run, need.step.kind)
    ]


def _got_to(evidence: Evidence, run: Run, kind: pb.TurnKind.ValueType) -> bool:
    """These steps ride at the end of other runs. One that was never begun is not to blame for how its run ended."""
    rides_along = kind in (pb.TURN_KIND_EDIT, pb.TURN_KIND_HISTORY) and run.steps[0].kind != kind
    return not rides_along or any(turn.run_id == run.id for turn in evidence.at(run.tier_tokens, kind))


def is_stuck(evidence: Evidence, tier: int, need: Need) -> bool:
    """A timeout is not tried again, since it has already cost the longest wait that the profile allows."""
    tries = tries_of(evidence, tier, need)
    return len(tries) >= _TRIES or any(past.error and past.error.kind == pb.ERROR_KIND_TIMEOUT for past in tries)
