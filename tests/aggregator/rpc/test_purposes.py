"""A profile for several users or for the agent workload leaves the answers of other readers as they were."""

import pytest

from ctxcert.abilities import UNSTATED
from ctxcert.v1.admin_service_pb2 import ApplyPolicyRequest
from ctxcert.v1.answer_pb2 import STATE_NEVER_MEASURED, STATE_STALE
from ctxcert.v1.certificate_service_pb2 import ListRequest, PickRequest, Query, WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert_aggregator.policy.file import load_policy
from tests.aggregator.scheduler.steps import certified
from tests.support.command import write_policy

pytestmark = pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)  # no SQL is at stake

AGENT = {"workload": "agent", "history_turns": 3, "suffix_tokens": 192}
TEAM = {"users": 4}


async def apply(fleet, **changes_by_name):
    profiles = []
    for name, changes in changes_by_name.items():
        profiles.append(load_policy(write_policy(fleet.folder, changes))["test"])
        profiles[-1].name = name
    await fleet.admin.ApplyPolicy(ApplyPolicyRequest(profiles=profiles))


def unstated(answer):
    """Return an answer without its statement, which is signed again at every change of the node."""
    answer.ClearField("statement")
    answer.ClearField("stated_at")
    return answer


@pytest.mark.parametrize("added", [AGENT, TEAM])
async def test_a_new_profile_that_is_not_yet_measured_changes_no_answer(aggregator, added):
    fleet, agent = await certified(aggregator)
    async with agent.identity.channel() as channel:
        stub = CertificateServiceStub(channel)
        before = await stub.Get(Query(model="m"))

        await apply(fleet, test={}, added=added)

        assert unstated(await stub.Get(Query(model="m"))) == unstated(before)
        assert [unstated(each) for each in (await stub.Pick(PickRequest())).fitting] == [unstated(before)]
        assert (await stub.Get(Query(model="m", users=2))).state == STATE_NEVER_MEASURED
        assert len((await stub.List(ListRequest())).answers) == 2
        for_two = await stub.List(ListRequest(query=Query(users=2)))
        assert [each.latency_tier for each in for_two.answers] == (["added"] if "users" in added else [])


@pytest.mark.parametrize("changed", [AGENT, TEAM])
async def test_a_stale_answer_goes_by_what_its_profile_is_for_now(aggregator, changed):
    fleet, agent = await certified(aggregator)

    await apply(fleet, test=changed, solo={})

    async with agent.identity.channel() as channel:
        stub = CertificateServiceStub(channel)
        assert (await stub.Get(Query(model="m"))).latency_tier == "solo"
        assert (await stub.Get(Query(model="m", latency_tier="test"))).state == STATE_STALE


@pytest.mark.parametrize(("abilities", "profiles"), [([], ["test"]), ([*UNSTATED, "Run.more"], ["added", "test"])])
async def test_an_agent_of_the_first_release_is_not_sent_what_would_make_its_answers_ambiguous(
    aggregator, abilities, profiles
):
    fleet = await aggregator()
    await apply(fleet, test={}, added=AGENT)
    agent = await fleet.agent(abilities=abilities)

    async with agent.identity.channel() as channel:
        update = await CertificateServiceStub(channel).Watch(WatchRequest()).read()

    assert sorted(answer.latency_tier for answer in update.answers) == profiles
