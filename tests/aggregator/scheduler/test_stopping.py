"""Samples are acknowledged without judging, and a confirming run still stops once its tier has failed."""

import asyncio
import threading

import pytest

from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.run_pb2 import STAGE_CONFIRM, Run
from ctxcert.v1.sample_pb2 import ENDING_ERROR, Probe
from ctxcert_aggregator.judge.evidence import Evidence
from ctxcert_aggregator.judge.turn_kinds import COLD, PROBE, WARM
from ctxcert_aggregator.scheduler import climber, run_stopper
from ctxcert_aggregator.scheduler.lookout import Lookout
from tests.support.fleet_in_process import samples_for
from tests.support.simulator import agentic, known_cell, turn

RUN = Run(tier_tokens=4096, workload=agentic().workload)


def first_to_be_judged(sample):
    """Return how many such samples it takes until the job is judged."""
    lookout = Lookout(Evidence(known_cell(), agentic(), LEVEL_FULL, [turn(RUN, WARM)] * 3), RUN.tier_tokens)
    return next(count for count in range(1, 1000) if lookout.wants_judging(sample))


@pytest.mark.parametrize(
    ("sample", "count"),
    [
        (turn(RUN, WARM), 100),
        (turn(RUN, PROBE, probe=Probe(expected=1, answered=1)), 100),
        (turn(RUN, PROBE, probe=Probe(expected=1, answered=2)), 12),
        (turn(RUN, WARM, ending=ENDING_ERROR), 1),
        (turn(RUN, COLD, decode_ms_per_token=101), 1),
        (turn(RUN, WARM, turn_ms=9500), 1),  # within its budget, but much slower than before
        (turn(RUN, WARM, prompt_tokens=2000), 1),
        (turn(RUN, WARM, reading={"devices": [{"lost": True}]}), 1),
    ],
)
def test_what_has_a_job_judged_in_mid_run(sample, count):
    assert first_to_be_judged(sample) == count


async def until_confirming(agent):
    while (run := await agent.lease()).stage != STAGE_CONFIRM or COLD not in {step.kind for step in run.steps}:
        await agent.carry_out(run)
    return run


@pytest.mark.parametrize("restarts", [False, pytest.param(True, marks=pytest.mark.long)])
async def test_a_failed_run_is_stopped_and_no_acknowledgement_waits_for_the_judge(aggregator, monkeypatch, restarts):
    fleet = await aggregator(level="full")
    agent = await fleet.agent()
    run = await until_confirming(agent)
    if restarts:
        await fleet.close()
        await fleet.start()
        await agent.connect(spooled_run_id=run.id)
    may_judge = threading.Event()
    climb_ladder = run_stopper.climb_ladder
    monkeypatch.setattr(run_stopper, "climb_ladder", lambda each: may_judge.wait(60) and climb_ladder(each))

    try:
        refusals = [await agent.send(sample) for sample in samples_for(run, per_token_ms=5000)[:8]]
    finally:
        may_judge.set()

    assert refusals == [""] * 8
    assert await agent.read("stop_run_id") == run.id


async def test_a_sound_run_has_its_job_judged_once(aggregator, monkeypatch):
    fleet = await aggregator(level="full")
    agent = await fleet.agent()
    run = await until_confirming(agent)
    judged = []
    climb_ladder = climber.climb_ladder
    for module in (climber, run_stopper):
        monkeypatch.setattr(module, "climb_ladder", lambda each: judged.append(each) or climb_ladder(each))

    await agent.carry_out(run)
    await agent.lease()

    assert len(judged) == 1


async def test_a_refused_sample_does_not_affect_those_stored_with_it(aggregator):
    fleet = await aggregator()
    agents = [await fleet.agent(name) for name in "abc"]
    runs = [await agent.lease() for agent in agents]
    samples = [samples_for(run)[0] for run in runs]
    samples[1].index = 7

    refusals = await asyncio.gather(*(agent.send(sample) for agent, sample in zip(agents, samples, strict=True)))

    assert [bool(refusal) for refusal in refusals] == [False, True, False]
    assert {run_id for (run_id,) in fleet.rows("SELECT run_id FROM samples")} == {runs[0].id, runs[2].id}
