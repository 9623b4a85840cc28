"""Fixtures for the commands' tests."""

import asyncio

import pytest

from ctxcert.v1.certificate_pb2 import STATUS_STALE
from ctxcert_aggregator.admin import local_store
from ctxcert_aggregator.store.db.core import Store
from tests.support.dashboard import add_record
from tests.support.simulated_records import record


@pytest.fixture
def upgraded(tmp_path):
    """The default state directory, after a driver upgrade that halved the context."""

    def fill(sql):
        add_record(sql, record(), STATUS_STALE, "the cell changed: driver_version", with_cell=False)
        add_record(sql, record(model="other"), STATUS_STALE, with_cell=False)
        add_record(sql, record(slowness=2.2, driver_version="2"), with_cell=False)

    async def write():
        async with Store(tmp_path / "xdg/ctxcert/ctxcert.db") as store:
            await store.transact(fill)

    (tmp_path / "xdg/ctxcert").mkdir(parents=True)
    asyncio.run(write())


@pytest.fixture
def store_openings(monkeypatch):
    """The path of each store that a command opens."""
    paths = []

    def counted(path):
        paths.append(path)
        return Store(path)

    monkeypatch.setattr(local_store, "Store", counted)
    return paths
