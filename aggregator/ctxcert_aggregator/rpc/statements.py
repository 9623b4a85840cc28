"""Signing the statement of a node's current records, and dating it anew without reading the node again.

One query in each round shows which nodes are unchanged. It does not rely on announcements, so a replica that has lost
its database stops dating statements, even before it notices the loss.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import structlog
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.answers.freshness import with_statement
from ctxcert.answers.states import is_in_force
from ctxcert.text.times import stamp
from ctxcert.trust import signing
from ctxcert.v1.answer_pb2 import Answer, Statement
from ctxcert.v1.envelope_pb2 import Envelope
from ctxcert_aggregator.scheduler.clock import Clock
from ctxcert_aggregator.store import published
from ctxcert_aggregator.store.db.core import Store, StoreFailed

log = structlog.get_logger()

_ROUND_S = 10


@dataclass(frozen=True)
class Stated:
    """A signed statement, and all that it takes to sign it again."""

    node: str
    sequences: Sequence[int]
    revision: int | None  # the node's, when it was read
    key: Ed25519PrivateKey
    round: int  # the last that had ended when it was signed
    envelope: Envelope


class Statements:
    def __init__(self, store: Store, clock: Clock, secret: bytes) -> None:
        self._store = store
        self._clock = clock
        self._secret = secret
        self._round = 0
        self._round_began = clock.cautious_now()
        self._revisions: dict[str, int] = {}

    async def keep_confirming(self) -> None:
        """Read every node's revision in each round. Runs until cancelled."""
        while True:
            await asyncio.sleep(_ROUND_S)
            try:
                await self._clock.ask_the_nodes()
                began = self._clock.cautious_now()
                self._revisions = await published.revisions(self._store)
            except StoreFailed as error:
                log.error("statements not renewed", error=str(error))
                continue
            self._round_began = began
            self._round += 1

    async def read(self, node: str, *, for_its_agent: bool = False) -> tuple[list[Answer], Stated]:
        """Read a node's answers from the store, and return them with their statement."""
        began = self._clock.cautious_now()  # before the read, since a record may end during it
        found = await published.to_sign(self._store, node, datetime.now(UTC), self._secret, for_its_agent=for_its_agent)
        sequences = sorted(answer.sequence for answer in found.answers if is_in_force(answer))
        stated = self._sign(node, sequences, found.revision, found.key, began)
        return with_statement(found.answers, stated.envelope), stated

    def renewed(self, stated: Stated) -> Stated | None:
        """Return the statement as of the last round: the same object, a newer one, or None if its node has changed."""
        if stated.round == self._round:
            return stated
        if stated.revision != self._revisions.get(stated.node):
            return None
        return self._sign(stated.node, stated.sequences, stated.revision, stated.key, self._round_began)

    def _sign(
        self, node: str, sequences: Sequence[int], revision: int | None, key: Ed25519PrivateKey, moment: datetime
    ) -> Stated:
        statement = Statement(node=node, stated_at=stamp(moment), sequences=sequences)
        envelope = signing.sign(key, signing.STATEMENT_TYPE, statement.SerializeToString())
        return Stated(node=node, sequences=sequences, revision=revision, key=key, round=self._round, envelope=envelope)
