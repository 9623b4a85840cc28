"""An agent is given only the work that it can do, over real gRPC."""

import asyncio
import contextlib

import grpc
import pytest

from ctxcert.abilities import UNSTATED, needed_for
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1.answer_pb2 import STATE_NEVER_MEASURED, STATE_PROVISIONAL, STATE_STALE
from ctxcert.v1.certificate_service_pb2 import Query, WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.control_service_pb2 import CertifyRequest
from ctxcert.v1.control_service_pb2_grpc import ControlServiceStub
from ctxcert.v1.identity_service_pb2 import ROLE_READER
from ctxcert.v1.policy_pb2 import LEVEL_QUICK
from ctxcert.v1.sample_pb2 import TURN_KIND_PRIME, TURN_KIND_PROBE
from ctxcert_aggregator import local
from ctxcert_aggregator.policy.file import load_policy
from ctxcert_aggregator.scheduler import climber
from ctxcert_aggregator.store import ladders
from tests.support.command import WITH_QUALITY, write_policy
from tests.support.fleet_in_process import ScriptedAgent, cell, until

EVERYTHING = sorted(UNSTATED)
# Only a profile with quality checks needs this.
WITHOUT_EDIT = sorted(UNSTATED - {"TURN_KIND_EDIT"})
# Every run needs this, but no profile shows it, so only the lease can notice.
WITHOUT_CUTOFF = sorted(UNSTATED - {"Run.cold_cutoff"})
NO_EDIT = "agent is too old for the profile checked (it lacks TURN_KIND_EDIT); upgrade the agent"
NO_CUTOFF = "agent is too old for the profile test (it lacks Run.cold_cutoff); upgrade the agent"


def profile(folder, name, changes=None):
    made = load_policy(write_policy(folder, changes))["test"]
    made.name = name
    return made


@pytest.fixture
async def start(aggregator):
    """Starts a fleet with the profile `test`, and with `checked` if asked. Returns it and a reader's stub."""
    async with contextlib.AsyncExitStack() as stack:

        async def start_fleet(checked=False):
            fleet = await aggregator()
            if checked:
                profiles = [profile(fleet.folder, "test"), profile(fleet.folder, "checked", WITH_QUALITY)]
                await fleet.admin.ApplyPolicy(admin_pb.ApplyPolicyRequest(profiles=profiles))
            identity = await fleet.join("reader", await fleet.token(role=ROLE_READER), as_agent=False)
            return fleet, CertificateServiceStub(await stack.enter_async_context(identity.channel()))

        yield start_fleet


def has_probes(run):
    return any(step.kind == TURN_KIND_PROBE for step in run.steps)


async def ask(reader, profile_name):
    return await reader.Get(Query(node="a", model="m", latency_tier=profile_name))


async def flags_of(fleet):
    return [(flag.code, flag.sentence) for flag in (await fleet.node()).flags]


async def work_while_possible(fleet, agent):
    """Carry out runs until all the jobs that are left wait for an upgrade, and return the runs."""

    async def next_step():
        jobs = (await fleet.node()).jobs
        if all("too old" in job.waiting for job in jobs):
            return "done"
        return any(not job.waiting for job in jobs)

    runs = [await agent.carry_out()]
    while await until(next_step) != "done":
        runs.append(await agent.carry_out())
    return runs


async def until_watch_says(watch, profile_name, words):
    while not any(each.latency_tier == profile_name and words in each.reason for each in (await watch.read()).answers):
        pass


async def test_an_old_agent_is_listed_as_that_and_keeps_its_other_profiles(start):
    fleet, reader = await start(checked=True)
    agent = await fleet.agent(abilities=WITHOUT_EDIT)

    runs = await work_while_possible(fleet, agent)

    assert all(needed_for(run) <= set(WITHOUT_EDIT) for run in runs)
    assert [(job.latency_tier, job.waiting) for job in (await fleet.node()).jobs] == [("checked", f"the {NO_EDIT}")]
    assert await flags_of(fleet) == [("too_old", f"The {NO_EDIT}.")]
    assert fleet.rows("SELECT failures, not_before_ms, series_id FROM jobs") == [(0, 0, None)]
    assert (await ask(reader, "test")).state == STATE_PROVISIONAL
    checked = await ask(reader, "checked")
    assert checked.state == STATE_NEVER_MEASURED
    assert checked.reason == f"The {NO_EDIT}."


async def test_after_an_upgrade_the_job_starts_by_itself_and_readers_hear_of_it(start):
    fleet, reader = await start(checked=True)
    agent = await fleet.agent(abilities=WITHOUT_EDIT)
    await work_while_possible(fleet, agent)
    watch = reader.Watch(WatchRequest(node="a"), timeout=30)
    await until_watch_says(watch, "checked", "too old")
    assert "too old" in (await ask(reader, "checked")).reason  # which is now in the cache

    await agent.connect(abilities=EVERYTHING)

    assert has_probes(await agent.lease())
    assert await flags_of(fleet) == []
    assert (await ask(reader, "checked")).reason == "It has not been measured yet."
    await until_watch_says(watch, "checked", "It has not been measured yet.")


async def test_an_agent_that_lists_nothing_does_all_that_its_release_could(start):
    fleet, _ = await start(checked=True)
    agent = await fleet.agent()

    run = await agent.lease()
    while not has_probes(run):
        await agent.carry_out(run)
        run = await agent.lease()

    assert await flags_of(fleet) == []


async def test_an_agent_that_lists_nothing_gets_no_step_that_its_release_never_had(start, monkeypatch):
    next_run = climber.next_run

    def with_new_step(evidence, ladder):
        run = next_run(evidence, ladder)
        run.steps.add(kind=TURN_KIND_PRIME, count=1)
        return run

    monkeypatch.setattr(climber, "next_run", with_new_step)
    fleet, _ = await start()

    await fleet.agent()

    await fleet.waiting("too old for the profile test (it lacks TURN_KIND_PRIME)")
    assert fleet.rows("SELECT id FROM runs") == []


async def test_a_run_that_needs_more_than_its_profile_shows_is_refused_once_and_then_waits(start, monkeypatch):
    fleet, reader = await start()
    watch = reader.Watch(WatchRequest(node="a"), timeout=30)
    lease = ladders.lease
    offered = []

    async def counting_lease(store, job_id, planned, *arguments):
        offered.append(planned.cell_id)
        return await lease(store, job_id, planned, *arguments)

    monkeypatch.setattr(ladders, "lease", counting_lease)
    agent = await fleet.agent(abilities=WITHOUT_CUTOFF)
    await fleet.waiting(NO_CUTOFF)
    await (await fleet.agent("b", [cell("other")])).finish()  # which takes many passes

    assert offered.count(agent.cells[0].id) == 1
    assert fleet.rows("SELECT id FROM runs WHERE node = 'a'") == []
    assert await flags_of(fleet) == [("too_old", f"The {NO_CUTOFF}.")]
    assert (await ask(reader, "test")).reason == f"The {NO_CUTOFF}."
    await until_watch_says(watch, "test", NO_CUTOFF)
    await agent.connect(abilities=EVERYTHING)
    await agent.finish()
    assert (await ask(reader, "test")).state == STATE_PROVISIONAL


async def test_a_run_is_not_sent_to_an_older_agent_that_connects_just_after_its_lease(start, monkeypatch):
    fleet, _ = await start()
    agent = fleet.scripted(await fleet.join("a"))
    lease = ladders.lease
    connected = asyncio.Event()

    async def lease_and_downgrade(*arguments):
        monkeypatch.setattr(ladders, "lease", lease)
        await connected.wait()
        run = await lease(*arguments)
        await agent.connect(abilities=WITHOUT_CUTOFF)
        return run

    monkeypatch.setattr(ladders, "lease", lease_and_downgrade)
    await agent.connect(abilities=EVERYTHING)
    connected.set()
    await fleet.waiting(NO_CUTOFF)
    await agent.report()  # which reads all that was sent before

    assert not any(message.HasField("lease") for message in agent._unread)
    assert fleet.rows("SELECT void FROM runs") == [(1,)]


class LocalSocket:
    """Stands in for an identity, so that a scripted agent dials the socket of `ctxcert certify`."""

    name = "a"

    def __init__(self, path):
        self.path = path

    def channel(self):
        return grpc.aio.insecure_channel(f"unix:{self.path}")


@pytest.fixture
async def local_socket(folder):
    socket = LocalSocket(folder / "certify.sock")
    serving = asyncio.create_task(local.run(socket.path, folder / "state"))

    async def is_listening():
        return serving.result() if serving.done() else socket.path.exists()

    await until(is_listening)
    yield socket
    serving.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await serving


@pytest.mark.parametrize(
    ("abilities", "name", "changes", "reason"),
    [(WITHOUT_EDIT, "checked", WITH_QUALITY, NO_EDIT), (WITHOUT_CUTOFF, "test", None, NO_CUTOFF)],
    ids=["the profile shows it", "only the run shows it"],
)
async def test_certify_is_refused_and_does_not_hang(local_socket, folder, abilities, name, changes, reason):
    agent = ScriptedAgent(None, local_socket, [cell()])
    await agent.connect(abilities=abilities)
    request = CertifyRequest(node="a", profile=profile(folder, name, changes), level=LEVEL_QUICK)

    async with local_socket.channel() as channel:
        with pytest.raises(grpc.aio.AioRpcError) as refusal:
            _ = [progress async for progress in ControlServiceStub(channel).Certify(request, timeout=30)]
    await agent.hang_up()

    assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert refusal.value.details() == f"the {reason}"


async def test_a_stale_answer_says_that_the_agent_is_too_old_to_renew_it(start):
    fleet, reader = await start()
    agent = await fleet.agent(abilities=WITHOUT_EDIT)
    await work_while_possible(fleet, agent)

    await fleet.admin.ApplyPolicy(admin_pb.ApplyPolicyRequest(profiles=[profile(fleet.folder, "test", WITH_QUALITY)]))

    answer = await ask(reader, "test")
    assert answer.state == STATE_STALE
    assert answer.reason.startswith("Certificate 1 is stale: its profile")
    assert answer.reason.endswith(". The " + NO_EDIT.replace("checked", "test") + ".")


@pytest.mark.parametrize("part", ["workload", "cold", "quality"])
async def test_a_profile_with_a_key_from_a_newer_release_is_refused(start, part):
    """The aggregator could neither ask that key of an agent nor judge by it."""
    fleet, _ = await start()
    newer = profile(fleet.folder, "test")
    getattr(newer, part).MergeFromString(b"\xf8\x07\x08")  # field 127, with the value 8

    with pytest.raises(grpc.aio.AioRpcError, match="upgrade the aggregator"):
        await fleet.admin.ApplyPolicy(admin_pb.ApplyPolicyRequest(profiles=[newer]))
