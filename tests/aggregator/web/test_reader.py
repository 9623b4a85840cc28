"""What the dashboard reads afresh, and what it reuses."""

from datetime import UTC, datetime
from types import SimpleNamespace

from ctxcert.v1.admin_service_pb2 import NODE_STATE_REMOVED
from ctxcert_aggregator.store import members, records
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.web import reader
from tests.support.dashboard import Dashboard, troubled_fleet


def test_a_revocation_or_a_removal_shows_at_the_next_request(tmp_path, monkeypatch):
    """Even while the costly part of the page, the jobs and flags, is being reused."""
    monkeypatch.setattr("ctxcert_aggregator.web.reader._REUSE_FACTOR", 10**9)
    act = Act(datetime.now(UTC))
    with Dashboard(tmp_path, troubled_fleet) as dashboard:
        assert dashboard.cells()["healthy"][0]["certified_context"] == 16384

        dashboard.call(records.revoke(dashboard.store, 1, "a fan had failed", act))
        dashboard.call(members.set_state(dashboard.store, "expiring", NODE_STATE_REMOVED, act))

        cells = dashboard.cells()
        assert (cells["healthy"][0]["standing"], cells["healthy"][0]["certified_context"]) == ("revoked", 0)
        assert "expiring" not in cells
        assert "no longer in the fleet" in dashboard.get("/certificate?number=3").text


async def test_a_read_that_the_database_held_up_is_not_reused_for_long(tmp_path, monkeypatch):
    clock, reads = SimpleNamespace(now=0), []
    monkeypatch.setattr(reader, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def stalled():
        reads.append(clock.now)
        clock.now += 60
        return []

    async with Store(tmp_path / "ctxcert.db") as store:
        fleet_reader = reader.FleetReader(store, stalled)
        for clock.now in (0, 80, 100):
            await fleet_reader.read()

    assert reads == [0, 100]
