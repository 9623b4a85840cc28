"""`ctxcert doctor`'s look at the aggregator's replicas."""

import pytest

from ctxcert_cli.checks.link import check_link
from tests.support.network import free_ports


@pytest.mark.parametrize("new_database", ["sqlite"], indirect=True)
async def test_every_replica_is_tried_and_one_that_answers_is_enough(aggregator):
    fleet = await aggregator()
    identity = await fleet.join("gpu-1")
    identity.save(fleet.folder)
    up = identity.address
    down, also_down = (f"127.0.0.1:{port}" for port in free_ports(2))

    async def checked(*addresses):
        results = await check_link(identity.at(addresses), fleet.folder)
        return [(each.level, each.text.split()[0] if each.topic == "aggregator" else each.topic) for each in results]

    assert await checked(down, up) == [("warning", down), ("ok", up), ("ok", "tls"), ("ok", "clock")]
    assert await checked(up, down) == [("ok", up), ("ok", "tls"), ("ok", "clock"), ("warning", down)]
    assert await checked(down, also_down) == [("problem", down), ("problem", also_down)]
