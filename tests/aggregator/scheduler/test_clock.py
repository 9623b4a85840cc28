"""The aggregator's clock jumps, and the node's does not."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from ctxcert.errors import ExpectedError
from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert.v1.answer_pb2 import STATE_EXPIRED, STATE_PROVISIONAL, STATE_STALE
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert.v1.certificate_service_pb2_grpc import CertificateServiceStub
from ctxcert_cli.checks.link import check_link
from tests.aggregator.scheduler.steps import recertify
from tests.support.clocks import DAY_S, Clocks, hurry
from tests.support.fleet_in_process import until

HELD = "is suddenly 40 days ahead of its own"


@pytest.fixture
def clocks(monkeypatch):
    hurry(monkeypatch)
    monkeypatch.setattr("ctxcert_aggregator.scheduler.clock._SETTLE_EVERY_S", 0.2)
    monkeypatch.setattr("ctxcert_aggregator.scheduler.loop._IDLE_S", 0.2)
    return Clocks(monkeypatch)


@pytest.fixture
async def measured(aggregator, clocks):
    with clocks.on("aggregator"):
        fleet = await aggregator()
    agent = await fleet.agent()
    await agent.finish()
    return fleet, agent


async def get(fleet):
    return await CertificateServiceStub(fleet._channel).Get(Query(node="a", model="m"))


async def set_clock(clocks, fleet, seconds, *, restart=False):
    if restart:
        await fleet.close()
    clocks.wrong_by_s["aggregator"] = seconds
    if restart:
        with clocks.on("aggregator"):
            await fleet.start()


def days_left(answer):
    return round((answer.expires_at.ToDatetime(UTC) - datetime.now(UTC)) / timedelta(days=1))


@pytest.mark.parametrize("restart", [False, pytest.param(True, marks=pytest.mark.long)])
async def test_a_jump_ahead_earns_no_long_record_and_what_it_expired_stays_ended(measured, clocks, restart):
    fleet, agent = measured

    await set_clock(clocks, fleet, 40 * DAY_S, restart=restart)
    assert (await get(fleet)).state == STATE_EXPIRED
    await agent.connect()
    await fleet.waiting(HELD)
    await agent.report()
    await fleet.waiting(HELD)
    assert fleet.rows("SELECT id FROM runs WHERE ending IS NULL") == []

    await set_clock(clocks, fleet, 0, restart=restart)
    got = await get(fleet)
    assert (got.state, "had expired before" in got.reason) == (STATE_STALE, True)
    await agent.connect()
    await agent.finish()
    got = await get(fleet)
    assert (got.state, got.sequence, days_left(got)) == (STATE_PROVISIONAL, 2, 30)


@pytest.mark.long
async def test_nothing_is_leased_between_a_jump_and_the_nodes_next_report(measured, clocks):
    fleet, _ = measured

    await set_clock(clocks, fleet, 40 * DAY_S)

    async def has_tried():
        return fleet.rows("SELECT id FROM jobs WHERE series_id IS NOT NULL")

    await until(has_tried)
    await fleet.apply()  # a write, and so after the lease would have been
    assert fleet.rows("SELECT id FROM runs WHERE ending IS NULL") == []


@pytest.mark.long
async def test_after_40_days_off_all_is_measured_again_and_if_both_clocks_were_wrong_that_is_undone(measured, clocks):
    fleet, agent = measured
    clocks.wrong_by_s[""] = 40 * DAY_S
    await set_clock(clocks, fleet, 40 * DAY_S, restart=True)
    await agent.connect()
    await agent.finish()
    got = await get(fleet)
    assert (got.state, got.sequence, days_left(got)) == (STATE_PROVISIONAL, 2, 70)

    clocks.wrong_by_s[""] = 0
    await set_clock(clocks, fleet, 0)
    await agent.report()
    await agent.finish()

    got = await get(fleet)
    assert (got.sequence, days_left(got)) == (3, 30)
    assert "clock was ahead" in fleet.rows("SELECT status_reason FROM records WHERE sequence = 2")[0][0]


async def test_a_clock_that_is_briefly_behind_costs_no_certificate(measured, clocks):
    fleet, _ = measured

    for seconds in (-40 * DAY_S, 0):
        await set_clock(clocks, fleet, seconds)
        assert (await get(fleet)).state == STATE_PROVISIONAL


@pytest.mark.long
async def test_a_pause_that_began_while_the_clock_was_ahead_does_not_last_40_days(measured, clocks):
    fleet, agent = measured
    await recertify(fleet)
    await agent.lease()
    await agent.hang_up()
    fleet.rows("UPDATE jobs SET failures = 1, not_before_ms = queued_ms + ?", 40 * DAY_S * 1000)
    fleet.rows("UPDATE runs SET lease_ends_ms = lease_ends_ms + ?", 40 * DAY_S * 1000)

    async def lease_is_short():
        [(ends_ms,)] = fleet.rows("SELECT lease_ends_ms FROM runs WHERE ending IS NULL")
        return ends_ms < (clocks.time() + 3600) * 1000

    await until(lease_is_short)
    await agent.connect()
    await agent.finish()

    assert (await get(fleet)).sequence == 2


async def test_statements_follow_a_jump_only_once_the_nodes_confirm_it(measured, clocks):
    fleet, agent = measured

    async def ahead_s():
        """Return the date of the third statement from now, against the machine's clock."""
        dates = set()

        async def has_three():
            await agent.report()
            got = await get(fleet)
            dates.add(got.stated_at.ToDatetime(UTC))
            return len(dates) >= 3

        await until(has_three)
        return (max(dates) - datetime.now(UTC)).total_seconds()

    await set_clock(clocks, fleet, 3600)
    assert -300 < await ahead_s() < 1

    clocks.wrong_by_s[""] = 3600

    async def follows():
        return await ahead_s() > 3000

    await until(follows)


@pytest.mark.long
async def test_what_expired_on_one_replica_is_not_valid_on_another(measured, clocks):
    fleet, _ = measured
    if not fleet.config.database:
        pytest.skip("replicas need PostgreSQL")
    other = fleet.replica()
    clocks.wrong_by_s["agent"] = 40 * DAY_S
    with clocks.on("agent"):  # another host's clock
        await other.start()
    try:
        assert (await get(other)).state in (STATE_EXPIRED, STATE_STALE)
    finally:
        await other.close()

    async def has_ended():
        return (await get(fleet)).state == STATE_STALE

    await until(has_ended)


@pytest.mark.parametrize("has_nodes", [False, True])
async def test_a_token_that_was_made_while_the_clock_was_ahead_ends_when_it_is_set_back(aggregator, clocks, has_nodes):
    with clocks.on("aggregator"):
        fleet = await aggregator()
    if has_nodes:
        await fleet.agent()
    sound = await fleet.token()
    await set_clock(clocks, fleet, 10 * DAY_S)
    await get(fleet)
    token = await fleet.token()

    await set_clock(clocks, fleet, 0)
    await get(fleet)

    with pytest.raises(ExpectedError, match="make another"):
        await fleet.join("b", token)
    assert (await fleet.join("b", sound)).name == "b"
    await set_clock(clocks, fleet, 10 * DAY_S)  # its date has come
    with pytest.raises(ExpectedError, match="make another"):
        await fleet.join("c", token)


async def test_a_clock_that_is_behind_accepts_no_later_token_and_ends_none(measured, clocks):
    fleet, _ = measured
    token = await fleet.token()

    await set_clock(clocks, fleet, -DAY_S)
    await get(fleet)
    with pytest.raises(ExpectedError, match="clock"):
        await fleet.join("b", token)
    await set_clock(clocks, fleet, 0)

    assert (await fleet.join("b", token)).name == "b"


async def test_a_node_that_was_removed_while_the_clock_was_ahead_can_join_with_a_new_token(measured, clocks):
    fleet, _ = measured
    old = await fleet.token()
    await set_clock(clocks, fleet, 10 * DAY_S)
    await get(fleet)
    await fleet.set_state("a", NODE_STATE_REMOVED)

    await set_clock(clocks, fleet, 0)
    await get(fleet)

    with pytest.raises(ExpectedError, match="removed after this token was made"):
        await fleet.join("a", old)
    assert (await fleet.join("a")).name == "a"


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
async def test_a_clock_that_is_behind_enough_to_drop_every_statement_is_reported(measured, clocks):
    fleet, agent = measured
    agent.identity.save(fleet.folder)

    for wrong_by_s, level in ((-30, "warning"), (30, "ok")):
        clocks.wrong_by_s["agent"] = wrong_by_s
        with clocks.on("agent"):
            await agent.report()
            checks = await check_link(agent.identity, fleet.folder)

        flags = [flag.sentence for flag in (await fleet.node()).flags if flag.code == "clock"]
        assert ["maximum age" in sentence for sentence in flags] == ([True] if wrong_by_s < 0 else [])
        assert [each.level for each in checks if each.topic == "clock"] == [level]


@pytest.mark.long
async def test_a_node_whose_clock_was_always_wrong_does_not_hold_statements_back_after_a_sleep(
    measured, clocks, monkeypatch
):
    fleet, agent = measured
    wrong = await fleet.agent("b")
    monkeypatch.setattr("ctxcert_aggregator.rpc.statements._ROUND_S", 1)  # so that both report within a round
    await asyncio.sleep(0.1)
    clocks.wrong_by_s[""] = 600
    await set_clock(clocks, fleet, 600)

    async def follows():
        await agent.report()
        await wrong.report(sent_at=datetime.now(UTC) - timedelta(hours=2))
        return (await get(fleet)).stated_at.ToDatetime(UTC) > datetime.now(UTC) + timedelta(seconds=300)

    await until(follows, limit_s=10)
