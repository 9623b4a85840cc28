"""The runs that follow a ladder: when they are asked for, what the record makes of them, and that no gate sees them."""

import functools
from dataclasses import replace

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert_aggregator.judge.climb.extras import extra_runs
from ctxcert_aggregator.judge.climb.ladder import climb_ladder
from ctxcert_aggregator.judge.evidence import PastRun
from ctxcert_aggregator.judge.record.waits import waits as waits_of
from ctxcert_aggregator.judge.turn_kinds import AFTER_PAUSE, NEW_TEXT
from ctxcert_aggregator.report import charts, markdown, waits
from tests.support import simulator
from tests.support.simulated_records import finding

CRASH = pb.Error(kind=pb.ERROR_KIND_OUT_OF_MEMORY, message="out of memory", backend_went_away=True)


@functools.cache
def finished(pause_s=360, level=LEVEL_FULL):
    profile = simulator.agentic(tiers=1, quality=False)
    profile.pause_s = pause_s
    return simulator.measure(simulator.Model(), profile, level=level)


def wanted(evidence):
    return extra_runs(evidence, climb_ladder(evidence))


def kinds_wanted(evidence):
    return [run.steps[0].kind for run in wanted(evidence)]


def after(evidence, *turns, **ending):
    """Return the evidence after its next extra run. Each turn is given by how it differs from a sound one."""
    run = wanted(evidence)[0]
    run.id = f"extra{len(evidence.extra_runs)}"
    samples = [simulator.turn(run, run.steps[0].kind, index=index, **turn) for index, turn in enumerate(turns)]
    return replace(evidence, runs=[*evidence.runs, PastRun(run, **ending)], samples=[*evidence.samples, *samples])


def said(evidence):
    return " ".join(waits.lines(finding(simulator.judge(evidence))))


def test_only_a_profile_that_asks_for_it_gets_the_pause_and_level_quick_gets_nothing():
    assert kinds_wanted(finished()) == [AFTER_PAUSE, NEW_TEXT]
    assert kinds_wanted(finished(pause_s=0)) == [NEW_TEXT]
    assert kinds_wanted(finished(level=LEVEL_QUICK)) == []
    assert said(finished(level=LEVEL_QUICK)) == "The wait after a pause is timed only at level full."


def test_a_record_for_several_users_says_why_it_has_no_waits():
    record = simulator.judge(finished(pause_s=0))
    profile = simulator.agentic(tiers=1, quality=False)
    profile.workload.users = 2

    result = waits_of(record, replace(finished(pause_s=0), profile=profile))

    assert list(result.gaps) == ["First output by new text is timed only with one user."]


def test_a_ladder_that_confirms_nothing_gets_nothing():
    evidence = simulator.measure(simulator.missing(1), simulator.agentic(tiers=1, quality=False))

    assert wanted(evidence) == []
    assert not simulator.judge(evidence).HasField("waits")


def test_a_reload_and_a_crash_in_them_change_nothing_but_the_waits():
    reloaded = {"paused_s": 360, "found_unloaded": True, "load_ms": 4000, "reused_tokens": 0, "first_output_ms": 9e4}
    crashed = {"planned_new_tokens": 256, "ending": pb.ENDING_ERROR, "error": CRASH}
    evidence = after(after(finished(), reloaded), {"planned_new_tokens": 0}, crashed, error=CRASH)

    record = simulator.judge(evidence)

    assert wanted(evidence) == []
    assert said(evidence) == (
        "First output at 4k, by new tokens: 0 in 1 s. After a pause of 6 min, first output took 90 s: the model had "
        "been unloaded and took 4 s to load, and the cache was lost. "
        "First output by new text is incomplete: out of memory."
    )
    assert "| 256, after the pause | 90 s | 3,824 | 0 | recomputed |" in markdown.as_markdown(finding(record))
    assert charts.first_outputs(finding(record)).count('class="point"') == 2
    without = simulator.judge(finished())
    for each in (record, without):
        each.ClearField("waits")
        del each.provenance.run_ids[:]
        del each.provenance.sample_ids[:]
    assert record == without
    assert record.provisional_context == 4096


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ({"paused_s": 360}, "the backend reported no load, and the cache was kept"),
        ({"paused_s": 360, "reused_tokens": 10}, "the backend reported no load, and the cache was lost"),
        ({"paused_s": 360, "reused_tokens": None}, "nothing shows whether the cache was kept"),
        ({"paused_s": 360, "reused_tokens": None, "found_unloaded": True}, "unloaded, and the cache was lost"),
        ({"paused_s": 1}, "not timed: with 256 new tokens, the agent did not wait out the pause"),
        ({"paused_s": 360, "prompt_tokens": 2048}, "the backend counted a prompt of only 2048 tokens"),
        ({"paused_s": 360, "first_output_ms": None}, "no output came"),
        ({"paused_s": 360, "disturbance": "another client"}, "not timed: with 256 new tokens, another client"),
    ],
)
def test_the_record_says_what_the_pause_did_or_why_its_turn_shows_nothing(turn, words):
    assert words in said(after(finished(), turn))


def test_a_job_tries_once_and_a_series_twice():
    curve_only = finished(pause_s=0)

    assert wanted(after(curve_only, cut_short=True)) == []
    assert said(after(curve_only, cut_short=True)) == "First output by new text was not timed: its run was stopped."
    assert wanted(after(curve_only, {"planned_new_tokens": 0}, earlier_job=True)) == []
    assert wanted(after(after(curve_only, earlier_job=True), earlier_job=True)) == []


def test_another_length_of_pause_is_waited_out_anew():
    evidence = after(finished(), {"paused_s": 360}, earlier_job=True)

    assert kinds_wanted(evidence) == [NEW_TEXT]
    assert kinds_wanted(replace(evidence, profile=finished(pause_s=600).profile)) == [AFTER_PAUSE, NEW_TEXT]


def test_stored_extra_runs_do_not_make_a_fresh_run_look_stored():
    evidence = after(finished(), {"paused_s": 360})
    stored = [*evidence.runs, *evidence.extra_runs]
    fresh = PastRun(evidence.runs[0].run)

    again = replace(evidence, runs=[*stored, fresh], stored_runs=len(stored), extra_runs=())

    assert again.fresh.runs == [fresh]
