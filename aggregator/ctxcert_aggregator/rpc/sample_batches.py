"""Storing the samples of many agents in one transaction, so that they share the wait for the disk."""

import asyncio
from collections.abc import Sequence
from datetime import UTC, datetime

from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.store import deliveries
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.store.deliveries import Delivery

_Waiting = tuple[Delivery, asyncio.Future[bool | Exception]]


class SampleBatches:
    """A batch is whatever arrived while the one before it was being stored. No sample waits for others to come."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[_Waiting] = []
        self._storing: asyncio.Task[None] | None = None

    async def add(self, node: str, sample: Sample) -> bool:
        """Return once the sample is committed, or return False if it was there already. Raise Refused for a bad one."""
        stored: asyncio.Future[bool | Exception] = asyncio.get_running_loop().create_future()
        self._waiting.append((Delivery(node, sample), stored))
        if self._storing is None or self._storing.done():
            self._storing = asyncio.create_task(self._store_all())
        outcome = await stored
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _store_all(self) -> None:
        while batch := self._waiting:
            self._waiting = []
            outcomes: Sequence[bool | Exception]
            try:
                outcomes = await deliveries.add_samples(self._store, [each for each, _ in batch], datetime.now(UTC))
            except Exception as error:  # every caller raises it
                outcomes = [error] * len(batch)
            for (_, stored), outcome in zip(batch, outcomes, strict=True):
                if not stored.cancelled():
                    stored.set_result(outcome)
