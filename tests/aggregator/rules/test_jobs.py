"""The life of a job."""

from dataclasses import replace
from datetime import timedelta

import pytest

from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY, ERROR_KIND_SETUP
from ctxcert_aggregator.rules import jobs
from ctxcert_aggregator.rules.jobs import Deferral, History, JobState
from tests.aggregator.rules.builders import NOW

MINUTE = timedelta(minutes=1)
EARLIER = NOW - timedelta(hours=3)
JOB = JobState(cause=jobs.NEW, level=LEVEL_QUICK, series_id="series")
IN_USE = RunEnd(error={"kind": ERROR_KIND_BUSY, "message": "in use"})
CRASH = RunEnd(cut_short=True, agent_died=True)


def test_backoff_doubles_up_to_a_limit():
    assert [jobs.backoff(n) / MINUTE for n in (1, 2, 3, 9, 5000)] == [5, 10, 20, 1280, 1380]


@pytest.mark.parametrize(
    ("has_valid_record", "model_has_records", "cause", "level"),
    [(False, False, "new", LEVEL_QUICK), (False, True, "stale", LEVEL_QUICK), (True, True, "renewal", LEVEL_FULL)],
)
def test_a_due_job_starts_quick_unless_that_would_replace_a_record(has_valid_record, model_has_records, cause, level):
    history = History(has_valid_record=has_valid_record, model_has_records=model_has_records, stale_records=3)

    assert jobs.due(history, LEVEL_FULL, NOW) == JobState(cause=cause, level=level)


@pytest.mark.parametrize(("stale_records", "failures", "minutes"), [(4, 1, 5), (6, 3, 20)])
def test_a_model_that_keeps_going_stale_is_damped(stale_records, failures, minutes):
    history = History(has_valid_record=False, model_has_records=True, stale_records=stale_records)

    job = jobs.due(history, LEVEL_FULL, NOW)

    assert job.failures == failures
    assert job.not_before == NOW + minutes * MINUTE
    assert job.retry_reason == f"Its certificate has gone stale {stale_records} times in a day."


def test_only_a_fresh_start_leaves_stored_samples_out():
    assert jobs.requested(LEVEL_FULL, NOW, has_valid_record=True, at_once=False).evidence_since == NOW
    assert jobs.attended(LEVEL_FULL, NOW, fresh=True).evidence_since == NOW
    assert jobs.attended(LEVEL_FULL, NOW, fresh=False).evidence_since == jobs.LONG_AGO


@pytest.mark.parametrize(("failures", "hours", "holds"), [(0, 11, True), (0, 12, False), (1, 0, False)])
def test_now_lasts_for_twelve_hours_or_until_a_failure(failures, hours, holds):
    assert jobs.still_ignores_windows(failures=failures, queued=NOW, now=NOW + timedelta(hours=hours)) == holds


def test_only_a_busy_backend_defers_a_job_and_never_an_attended_one():
    assert jobs.made_way_for_users(JOB, IN_USE)
    assert not jobs.made_way_for_users(JOB, RunEnd(error={"kind": ERROR_KIND_SETUP}))
    assert not jobs.made_way_for_users(replace(JOB, cause=jobs.ATTENDED), IN_USE)


@pytest.mark.parametrize(
    ("before", "made_progress", "after"), [(None, False, NOW), (EARLIER, False, EARLIER), (EARLIER, True, NOW)]
)
def test_a_deferral_is_no_failure_and_counts_from_the_last_progress(before, made_progress, after):
    deferral = Deferral(made_progress=made_progress, pause=MINUTE)

    job = jobs.after_run(replace(JOB, deferred_since=before), IN_USE, 0, deferral, NOW)

    assert job == replace(JOB, deferred_since=after, not_before=NOW + MINUTE, retry_reason="in use")


def test_the_samples_of_a_deferred_run_are_judged():
    deferral = Deferral(made_progress=False, pause=MINUTE)

    assert jobs.after_run(JOB, IN_USE, 1, deferral, NOW).unjudged
    assert jobs.after_run(replace(JOB, unjudged=True), IN_USE, 0, deferral, NOW).unjudged


def test_an_ordinary_run_ends_a_deferral_and_a_row_of_crashes():
    troubled = replace(JOB, deferred_since=EARLIER, retry_reason="in use", crashes=4)

    assert jobs.after_run(troubled, RunEnd(), 0, None, NOW) == replace(JOB, unjudged=True)


def test_the_fifth_crash_in_a_row_backs_off():
    fourth = jobs.after_run(replace(JOB, crashes=3), CRASH, 1, None, NOW)
    fifth = jobs.after_run(fourth, CRASH, 1, None, NOW)

    assert fourth == replace(JOB, crashes=4, unjudged=True)
    assert fifth.failures == 1
    assert fifth.not_before == NOW + 5 * MINUTE
    assert "each of the last 5 runs" in fifth.retry_reason


def test_going_on_does_not_shorten_a_pause():
    paused = replace(JOB, unjudged=True, not_before=NOW + MINUTE)

    assert jobs.continued(paused, NOW) == replace(JOB, not_before=NOW + MINUTE)
    assert jobs.continued(paused, NOW + 2 * MINUTE).not_before == NOW + 2 * MINUTE


def test_a_failure_backs_off_further_and_respects_windows_again():
    job = jobs.after_failure(replace(JOB, failures=1, unjudged=True, ignores_windows=True), "broken", NOW)

    assert job == replace(JOB, failures=2, retry_reason="broken", not_before=NOW + 10 * MINUTE)


def test_a_quick_record_leads_on_to_the_fleets_level():
    job = jobs.after_record(replace(JOB, failures=2), LEVEL_FULL, None, NOW)

    assert job == replace(JOB, level=LEVEL_FULL, unjudged=True)
    assert jobs.after_record(job, LEVEL_FULL, None, NOW) is None


def test_a_record_that_deserves_a_retry_starts_afresh_after_a_pause():
    job = jobs.after_record(JOB, LEVEL_FULL, "nothing passed", NOW)

    assert job == JobState(
        cause=jobs.NEW,
        level=LEVEL_QUICK,
        evidence_since=NOW,
        failures=1,
        retry_reason="nothing passed",
        not_before=NOW + 5 * MINUTE,
    )


@pytest.mark.parametrize("retry_reason", [None, "nothing passed"])
def test_an_attended_job_ends_with_its_record(retry_reason):
    assert jobs.after_record(replace(JOB, cause=jobs.ATTENDED), LEVEL_FULL, retry_reason, NOW) is None
