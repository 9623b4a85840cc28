"""Storing the samples of many agents in one transaction, so that they share its cost and the wait for the disk."""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime

from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.store import deliveries
from ctxcert_aggregator.store.db.core import Store
from ctxcert_aggregator.store.deliveries import Delivery

_GATHER_S = 0.5
_LARGEST_BATCH = 100

# Whether the sample is new, once it is committed. Otherwise why it was refused, or how the store failed.
Outcome = asyncio.Future[bool | Exception]


class SampleBatches:
    """Stores samples in the order given. Each waits a moment for others to come, unless somebody is in a hurry."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[Delivery, Outcome]] = []
        self._is_due = asyncio.Event()
        self._storing: asyncio.Task[None] | None = None

    def add(self, node: str, sample: Sample) -> Outcome:
        outcome: Outcome = asyncio.get_running_loop().create_future()
        self._waiting.append((Delivery(node, sample, datetime.now(UTC)), outcome))
        if len(self._waiting) >= _LARGEST_BATCH:
            self.hurry()
        if self._storing is None or self._storing.done():
            self._storing = asyncio.create_task(self._store_all())
        return outcome

    def hurry(self) -> None:
        """Have the samples that are waiting stored as soon as can be."""
        if self._waiting:
            self._is_due.set()

    async def _store_all(self) -> None:
        while self._waiting:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GATHER_S):
                    await self._is_due.wait()
            self._is_due.clear()
            due = self._waiting
            self._waiting = []
            for first in range(0, len(due), _LARGEST_BATCH):
                await self._store_batch(due[first : first + _LARGEST_BATCH])

    async def _store_batch(self, batch: Sequence[tuple[Delivery, Outcome]]) -> None:
        results: Sequence[bool | Exception]
        try:
            results = await deliveries.add_samples(self._store, [delivery for delivery, _ in batch])
        except Exception as error:  # every stream raises it
            results = [error] * len(batch)
        for (_, outcome), result in zip(batch, results, strict=True):
            if not outcome.cancelled():
                outcome.set_result(result)
            await asyncio.sleep(0)  # so that a reader's call need not wait for a whole batch of acknowledgements
