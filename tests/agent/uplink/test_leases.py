"""When a leased run is stopped. A timer of 0 s fires before any later one, so no test here depends on speed."""

import asyncio

from ctxcert.v1.agent_service_pb2 import Lease
from ctxcert_agent.uplink.leases import Leases


def leases_of(*run_ids):
    leases = Leases()
    leases.on_connected(lease_s=0)
    for run_id in run_ids:
        leases.add(Lease(run={"id": run_id}))
    return leases


async def test_only_the_named_run_is_stopped():
    leases = leases_of("first", "second")
    first = leases.start_next()

    leases.stop("second")

    assert (first.run.id, first.stop.is_set()) == ("first", False)
    assert leases.start_next().stop.is_set()


async def test_without_a_link_the_running_run_stops_with_its_lease_and_no_other_starts():
    leases = leases_of("first", "second")
    running = leases.start_next()

    leases.on_disconnected()

    assert not leases.has_waiting
    await asyncio.wait_for(running.stop.wait(), 30)


async def test_a_run_goes_on_if_the_link_is_back_in_time():
    leases = leases_of("first")
    running = leases.start_next()

    leases.on_disconnected()
    leases.on_connected(lease_s=0)
    await asyncio.sleep(0.001)

    assert not running.stop.is_set()


async def test_a_lease_with_a_limit_stops_its_run():
    leases = Leases()

    leases.add(Lease(run={"id": "run"}, stop_after_s=0))

    await asyncio.wait_for(leases.start_next().stop.wait(), 30)
