"""Taking in what an agent delivers for a run: its samples and its end. Receiving either twice is harmless."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ctxcert.v1.run_pb2 import STAGE_EXTRA, Run, RunEnd
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.intake import problem_with_sample
from ctxcert_aggregator.rules import jobs as job_rules
from ctxcert_aggregator.rules import run_ends
from ctxcert_aggregator.store import jobs, nodes, runs, samples
from ctxcert_aggregator.store.db.core import WORK, Refused, Sql, ms, transaction


class Delivery(NamedTuple):
    node: str
    sample: Sample
    arrived: datetime


def _never_assigned(node: str, run_id: str) -> Refused:
    return Refused(f"run {run_id[:40]!r} was never assigned to {node}")


@transaction
def add_samples(sql: Sql, delivered: Sequence[Delivery]) -> list[bool | Refused]:
    """Store samples, and return for each whether it is new, or why it was refused."""
    intakes = runs.intakes(sql, {delivery.sample.run_id for delivery in delivered})
    outcomes: list[bool | Refused] = []
    new = []
    for node, sample, arrived in delivered:
        intake = intakes.get(sample.run_id)
        if intake is None or intake.node != node:
            outcomes.append(_never_assigned(node, sample.run_id))
            continue
        outcome = _outcome(sample, intake)
        if outcome is True:
            intake.stored += 1
            new.append(_with_start_between(sample, intake.leased_ms, ms(arrived)))
        outcomes.append(outcome)
    if new:
        samples.add(sql, *new)
    return outcomes


def _outcome(sample: Sample, intake: runs.Intake) -> bool | Refused:
    """Return whether a sample is new, or why it is refused. A refused one leaves a gap, which voids its run."""
    if problem := problem_with_sample(sample, intake.run, intake.result_class):
        return Refused(problem)
    if sample.index < intake.stored:
        return False
    if intake.has_ended:
        return Refused(f"run {sample.run_id} has ended")
    if sample.index > intake.stored:
        return Refused(f"sample {intake.stored} of run {sample.run_id} is missing")
    return True


def _with_start_between(sample: Sample, earliest_ms: int, latest_ms: int) -> Sample:
    """Return a copy whose start is inside the lease. Expiry counts from it, and the node's clock may be wrong."""
    started_ms = sample.started_at.seconds * 1000 + sample.started_at.nanos // 10**6
    corrected = Sample()
    corrected.CopyFrom(sample)
    corrected.started_at.FromMilliseconds(min(max(started_ms, earliest_ms), latest_ms))
    return corrected


@transaction
def end_run(sql: Sql, node: str, end: RunEnd, now: datetime) -> None:
    """Close a run, and move its job on."""
    if not end.sample_count and not runs.exists(sql, end.run_id):
        return  # an empty run that has been deleted
    run = runs.find(sql, node, end.run_id)
    if run is None:
        raise _never_assigned(node, end.run_id)
    if run.ending is not None:
        return
    stored = samples.count(sql, run.id)
    end = run_ends.as_stored(end, stored)
    runs.close(sql, end, void=run_ends.voids_samples(end))
    sql.announce(WORK)
    deferral = None
    # An extra run gets one try, however it ends. The record does not wait for a second.
    is_extra = Run.FromString(run.run).stage == STAGE_EXTRA
    if job := jobs.find(sql, run.job_id):
        state = jobs.state_of(job)
        if job_rules.made_way_for_users(state, end) and not is_extra:
            deferral = _deferral(sql, node, run.id)
        jobs.save(sql, job.id, job_rules.after_run(state, end, stored, deferral, now))
    # The judge gives up on a step that gets nowhere in three runs. A run that had to stop is not one of those.
    if (deferral or end.cut_short) and not is_extra:
        if stored:
            runs.detach(sql, run.id)
        else:
            runs.delete(sql, run.id)


def _deferral(sql: Sql, node: str, run_id: str) -> job_rules.Deferral:
    return job_rules.Deferral(
        made_progress=run_ends.made_progress(samples.of_run(sql, run_id)),
        pause=timedelta(seconds=nodes.last_hello(sql, node).check_interval_s),
    )
