"""Reading the store of `ctxcert certify`, which has no service running in front of it.

The queries for reports and exports load much that `pick` does not need, so they are imported where they are used.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from ctxcert.answers import choose
from ctxcert.answers.query import wanted_facts, with_facts
from ctxcert.answers.states import as_of
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.bundle_pb2 import Bundle
from ctxcert.v1.certificate_pb2 import Certificate
from ctxcert.v1.certificate_service_pb2 import PickRequest, PickResponse, Query
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert_aggregator.admin.file_names import STORE_FILE
from ctxcert_aggregator.store import keys, published, stays, upgrades
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Store

if TYPE_CHECKING:
    from ctxcert_aggregator.store.overview import Issued as Issued


class LocalStore:
    """An open store, with blocking methods."""

    def __init__(self, store: Store, loop: asyncio.AbstractEventLoop) -> None:
        self._store = store
        self._run = loop.run_until_complete

    def issued(self) -> "list[Issued]":
        """Return a summary of every record, oldest first."""
        from ctxcert_aggregator.store import overview  # not for `pick`

        return self._run(overview.all_issued(self._store, datetime.now(UTC)))

    def backends_by_cell(self, node: str, model: str) -> dict[str, set[str]]:
        """Return the addresses at which each cell of a model has been. Release 0.2.0 noted none."""
        return self._run(stays.backends_by_cell(self._store, node, model))

    def certificate(self, sequence: int) -> Certificate:
        """Return one record with its status."""
        from ctxcert_aggregator.store import listings  # not for `pick`

        return self._run(listings.certificate(self._store, sequence, datetime.now(UTC))).certificate

    def export(self, sequence: int) -> Bundle:
        """Return one record with its evidence, signed."""
        from ctxcert_aggregator.store import exports  # not for `pick`

        return self._run(exports.bundle(self._store, sequence, keys.NO_SECRET, Act(datetime.now(UTC))))

    def signing_keys(self) -> list[SigningKey]:
        return self._run(keys.listed(self._store))

    def pick(self, request: PickRequest) -> PickResponse:
        """Rank the last record of each model, as a service would. Only the node in the request counts."""
        of_node = [answer for answer in self.answers(Query()) if answer.node == request.query.node]
        return choose.rank(of_node, request)

    def answers(self, query: Query) -> list[Answer]:
        """Return the last record of each model that has the query's facts, on every host that shares this store."""
        now = datetime.now(UTC)
        answers = with_facts(self._run(published.last_certified(self._store, now)), wanted_facts(query))
        return [as_of(answer, now) for answer in answers]


@contextlib.contextmanager
def open_store(state_dir: Path) -> Iterator[LocalStore]:
    """Open the store in a state directory. One from an earlier release gets a key, and its records a review."""
    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        cleanup = contextlib.AsyncExitStack()
        try:
            store = loop.run_until_complete(cleanup.enter_async_context(Store(state_dir / STORE_FILE)))
            loop.run_until_complete(keys.prepare(store, keys.NO_SECRET, Act(datetime.now(UTC))))
            loop.run_until_complete(upgrades.take_over(store, datetime.now(UTC)))
            loop.run_until_complete(upgrades.review(store, datetime.now(UTC)))
            yield LocalStore(store, loop)
        finally:
            loop.run_until_complete(cleanup.aclose())
