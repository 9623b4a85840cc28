"""Who gets in, who may do what, and what is refused with which reason."""

import asyncio
import dataclasses
import gc
import math
from datetime import UTC, datetime

import grpc
import pytest

from ctxcert.errors import ConfigError
from ctxcert.rpc.refusals import REMOVED_METADATA
from ctxcert.trust import identity as identities
from ctxcert.trust import joining
from ctxcert.v1 import admin_service_pb2 as admin_pb
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert.v1.agent_service_pb2_grpc import AgentServiceStub
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE
from ctxcert.v1.certificate_service_pb2 import WatchRequest
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert.v1.identity_service_pb2 import ROLE_ADMIN, ROLE_READER, JoinRequest, RenewRequest, WhoAmIRequest
from ctxcert.v1.identity_service_pb2_grpc import IdentityServiceStub
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_aggregator.rpc.agents import Agents
from tests.support.fleet_in_process import samples_for, until

ADMIN_METHODS = admin_pb.DESCRIPTOR.services_by_name["AdminService"].methods
OPEN_TO_READERS = {"ListNodes", "ListCertificates", "GetCertificate", "GetPolicy"}


async def refusal_of(call, *, removed=False):
    """Return the sentence of a refusal. It must carry the code for a removed node if `removed`, and never otherwise."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    assert (REMOVED_METADATA[0] in list(caught.value.trailing_metadata() or ())) == removed
    return caught.value.details()


async def who(identity):
    async with identity.channel() as channel:
        return await IdentityServiceStub(channel).WhoAmI(WhoAmIRequest())


async def test_a_token_works_as_often_as_it_was_made_for_even_in_a_rush(aggregator):
    fleet = await aggregator()
    token = await fleet.token(uses=2)

    outcomes = await asyncio.gather(*(fleet.join(name, token) for name in "abcd"), return_exceptions=True)

    refusals = [str(each) for each in outcomes if isinstance(each, ConfigError)]
    assert len(refusals) == 2
    assert all("the token has been used" in each for each in refusals)
    assert token.secret not in str(fleet.rows("SELECT * FROM tokens") + fleet.rows("SELECT * FROM audit"))


async def test_bad_tokens_are_refused_and_spend_nothing(aggregator):
    fleet = await aggregator()
    other = await aggregator()
    good = await fleet.token()
    revoked = await fleet.token()
    [*_, (revoked_id,)] = fleet.rows("SELECT id FROM tokens ORDER BY created_ms")
    await fleet.admin.RevokeToken(admin_pb.RevokeTokenRequest(id=revoked_id))

    for name, token, as_agent, words in [
        ("a", await fleet.token(lifetime_s=0.001), True, "the token expired at"),
        ("a", revoked, True, "unknown or was revoked"),
        ("a", dataclasses.replace(good, pin=(await other.token()).pin), True, "has another CA"),
        ("a", good, False, "use it with `ctxcert agent join`"),
        ("a\x1b[2J", good, True, "is not a name"),
    ]:
        with pytest.raises(ConfigError, match=words):
            await fleet.join(name, token, as_agent)

    assert (await fleet.join("a", good)).name == "a"


async def test_a_join_whose_answer_was_lost_can_be_repeated(aggregator):
    fleet = await aggregator()
    token = await fleet.token()
    key = identities.key_pem(identities.new_key())

    for _ in range(2):
        (fleet.folder / "joining.key").write_bytes(key)
        identity = await joining.join(token, "a", fleet.folder, as_agent=True)

    assert (await who(identity)).name == "a"


async def test_only_a_token_for_its_name_replaces_a_node_and_the_history_stays(aggregator):
    fleet = await aggregator()
    old = await fleet.agent("a")
    await old.finish()
    with pytest.raises(ConfigError, match="a has joined already"):
        await fleet.join("a")

    new = fleet.scripted(await fleet.join("whatever", await fleet.token(name="a")))
    await new.connect()

    assert "replaced by a later join" in await refusal_of(old.read("lease"))
    assert "replaced by a later join" in await refusal_of(who(old.identity))
    assert [(each.node, each.sequence) for each in await fleet.valid()] == [("a", 1)]
    await new.connect(machine="its replacement, with the same specification")
    assert [each.status_reason for each in await fleet.certificates()] == ["the node is now another machine"]
    assert await new.finish()


async def test_a_removed_node_is_cut_off_at_once_and_may_come_back(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()
    await agent.finish()

    await fleet.set_state("a", admin_pb.NODE_STATE_REMOVED)

    assert await refusal_of(agent.read("lease"), removed=True) == "a was removed from the fleet"
    assert "a was removed from the fleet" in await refusal_of(agent.connect(), removed=True)
    assert [each.status for each in await fleet.certificates(everything=True)] == [STATUS_REVOKED]
    assert await (await fleet.agent("a")).finish()  # measured afresh
    history = (await fleet.admin.GetCertificate(admin_pb.GetCertificateRequest(sequence=2))).history
    assert [each.sequence for each in history] == [2, 1]


async def test_a_stream_opened_before_a_removal_cannot_say_hello_after_it(aggregator):
    fleet = await aggregator()
    async with (await fleet.join("a")).channel() as channel:
        stream = AgentServiceStub(channel).Work()
        await stream.wait_for_connection()
        await IdentityServiceStub(channel).WhoAmI(WhoAmIRequest())  # by now the stream has arrived too

        await fleet.set_state("a", admin_pb.NODE_STATE_REMOVED)

        async def say_hello():
            await stream.write(AgentMessage(hello={"node": "a", "generation": 1, "check_interval_s": 1}))
            await stream.read()

        assert "a was removed" in await refusal_of(say_hello(), removed=True)


async def test_a_stream_that_ends_before_its_hello_is_let_go(aggregator):
    fleet = await aggregator()
    async with (await fleet.join("a")).channel() as channel:
        stream = AgentServiceStub(channel).Work()

        await stream.done_writing()

        assert await stream.code() == grpc.StatusCode.OK


async def test_a_removal_ends_the_nodes_watch_and_refuses_a_new_one(aggregator):
    fleet = await aggregator()
    async with (await fleet.join("a")).channel() as channel:
        stub = CertificateServiceStub(channel)
        watch = stub.Watch(WatchRequest())
        await watch.read()

        await fleet.set_state("a", admin_pb.NODE_STATE_REMOVED)

        assert "a was removed from the fleet" in await refusal_of(watch.read(), removed=True)
        assert "a was removed from the fleet" in await refusal_of(stub.Watch(WatchRequest()).read(), removed=True)


async def test_a_removal_between_the_guard_and_the_greeting_is_told_as_one(aggregator, monkeypatch):
    fleet = await aggregator()
    agent = fleet.scripted(await fleet.join("a"))
    greet = Agents._greet

    async def greet_after_removal(*arguments):
        await fleet.set_state("a", admin_pb.NODE_STATE_REMOVED)
        return await greet(*arguments)

    monkeypatch.setattr(Agents, "_greet", greet_after_removal)

    assert "a was removed from the fleet" in await refusal_of(agent.connect(), removed=True)


async def test_a_read_that_fails_as_its_stream_is_refused_leaves_no_traceback(aggregator, monkeypatch):
    read = Agents._read
    unhandled = []

    async def read_until_aborted(*arguments):
        try:
            await read(*arguments)
        except asyncio.CancelledError:
            raise grpc.aio.AbortError from None  # as gRPC does when a message has just arrived

    monkeypatch.setattr(Agents, "_read", read_until_aborted)
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context["message"]))
    fleet = await aggregator()
    agent = await fleet.agent()
    await agent.finish()

    await fleet.set_state("a", admin_pb.NODE_STATE_REMOVED)

    assert await refusal_of(agent.read("lease"), removed=True) == "a was removed from the fleet"
    await fleet.close()
    gc.collect()  # asyncio reports a task's lost error when it frees the task
    assert unhandled == []


async def test_only_admins_may_call_the_admin_methods_that_do_more_than_list(aggregator):
    fleet = await aggregator()
    reader = await fleet.join("r", await fleet.token(role=ROLE_READER), as_agent=False)
    admin = await fleet.join("dana", await fleet.token(role=ROLE_ADMIN), as_agent=False)

    for identity, role in ((reader, "reader"), (await fleet.join("a"), "agent")):
        async with identity.channel() as channel:
            for method in ADMIN_METHODS:
                if role == "reader" and method.name in OPEN_TO_READERS:
                    continue
                call = getattr(AdminServiceStub(channel), method.name)(getattr(admin_pb, method.input_type.name)())
                assert f"has the role {role}, which may not call {method.name}" in await refusal_of(call)
    assert "may not call Work" in await refusal_of(fleet.scripted(admin).connect())
    async with admin.channel() as channel:
        request = admin_pb.SetNodeStateRequest(name="r", state=admin_pb.NODE_STATE_REMOVED)
        await AdminServiceStub(channel).SetNodeState(request)

    assert "r was removed" in await refusal_of(who(reader), removed=True)
    assert [(e.actor, e.action, e.node) for e in await fleet.audit()][-1] == ("dana", "node.remove", "r")


async def test_strangers_can_only_join(aggregator):
    fleet = await aggregator()
    other = await aggregator()
    ours = await fleet.join("a")
    theirs = await other.join("a")

    for wrong in (dataclasses.replace(ours, pem=theirs.pem), dataclasses.replace(ours, pem=None)):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await who(wrong)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "handshake" in (await refusal_of(who(dataclasses.replace(ours, ca=theirs.ca)))).lower()
    async with identities.tls_channel((await fleet.token()).address, ours.ca) as door:
        assert "a stranger may not call Renew" in await refusal_of(IdentityServiceStub(door).Renew(RenewRequest()))
        assert "signing request" in await refusal_of(IdentityServiceStub(door).Join(JoinRequest(signing_request="x")))
        assert "not found" in await refusal_of(AdminServiceStub(door).ListNodes(admin_pb.ListNodesRequest()))


async def test_an_identity_ends_even_on_an_open_stream(aggregator):
    fleet = await aggregator(identity_days=3 / 86400)
    agent = await fleet.agent()

    async def is_over():
        return datetime.now(UTC) > agent.identity.certificate.not_valid_after_utc

    await until(is_over)

    assert "the identity of a expired" in await refusal_of(agent.end(RunEnd(run_id="any")))
    assert (await who(await fleet.join("b"))).name == "b"  # so the server has renewed its own


async def test_an_agent_cannot_write_for_another_node(aggregator):
    fleet = await aggregator()
    honest = await fleet.agent("a")
    other = await fleet.agent("b")
    run = await honest.lease()

    assert "was never assigned to b" in await other.send(samples_for(run)[0])
    assert "was never assigned to b" in await other.end(RunEnd(run_id=run.id))
    assert "b may not speak for a" in await refusal_of(other.connect(node="a"))
    assert fleet.rows("SELECT * FROM samples") == []


async def test_impossible_samples_are_refused_and_void_their_run(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()
    run = await agent.lease()
    *good, last = samples_for(run)
    for sample in good:
        await agent.send(sample)

    for change, words in [
        ({"first_output_ms": math.nan}, "negative or non-finite first_output_ms"),
        ({"turn_ms": -1}, "negative or non-finite turn_ms"),
        ({"reading": {"devices": [{"other_busy_share": math.inf}]}}, "non-finite other_busy_share"),
        ({"disturbance": "x" * 100_000}, "is oversized"),
        ({"ending": 99}, "an unknown ending"),
        ({"run_id": "invented"}, "was never assigned to a"),
        ({"tier_tokens": 131072}, "its run is at another tier"),
        ({"kind": pb.TURN_KIND_PROBE}, "its run has no such turn"),
        ({"caller": pb.CALLER_ACP}, "another route"),
        ({"index": 50}, f"sample {last.index} of run {run.id} is missing"),
    ]:
        bad = pb.Sample()
        bad.CopyFrom(last)
        bad.MergeFrom(pb.Sample(**change))
        assert words in await agent.send(bad)
    await agent.end(RunEnd(run_id=run.id, sample_count=len(good) + 1))

    await fleet.waiting(f"only {len(good)} of the run's {len(good) + 1} samples")
    assert fleet.rows("SELECT void FROM runs") == [(1,)]
    assert not await fleet.certificates()


async def test_an_inventory_that_cannot_be_believed_is_refused_and_leaves_nothing_valid(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()
    await agent.finish()
    agent.cells[0].facts["backend_version"].text = "b2"

    await agent.stream.write(AgentMessage(inventory={"backends": [{"cells": [{"cell": agent.cells[0]}]}]}))

    assert "does not follow from its facts" in await refusal_of(agent.read("ack"))
    assert [each.status for each in await fleet.certificates(everything=True)] == [STATUS_STALE]


async def test_a_message_beyond_all_limits_ends_only_its_own_stream(aggregator):
    fleet = await aggregator()
    agent = await fleet.agent()

    with pytest.raises(grpc.aio.AioRpcError):
        await agent.send(pb.Sample(nonce="x" * 5_000_000))

    await agent.connect()
    assert await agent.finish()


async def test_a_copy_of_a_state_directory_falls_behind_and_is_refused(aggregator):
    fleet = await aggregator()
    original = await fleet.agent(generation_nonce="first")
    copy = fleet.scripted(original.identity)

    assert "another agent is connected as a" in await refusal_of(copy.connect(generation=2, generation_nonce="copy"))
    await original.connect(generation_nonce="second")
    await original.hang_up()

    async def has_left():
        return not (await fleet.node()).connected

    await until(has_left)
    assert "another agent has connected as a" in await refusal_of(copy.connect(generation=2, generation_nonce="copy"))
    assert "copied_identity" in [flag.code for flag in (await fleet.node()).flags]
    await original.connect(generation=2, generation_nonce="second", process="restarted before it saved the welcome")
