"""What the certificate service answers from on the aggregator: the store, through a cache that the store empties."""

import asyncio
import bisect
import contextlib
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import UTC, datetime

import grpc

from ctxcert.answers.freshness import with_statement
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2 import Update
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert_aggregator.rpc.access import Context, Peer, peer, readmit
from ctxcert_aggregator.rpc.statements import Stated, Statements
from ctxcert_aggregator.scheduler.clock import Clock
from ctxcert_aggregator.store import keys, published
from ctxcert_aggregator.store.db.core import EVERY_NODE, WORK, Store

_RENEW_EVERY_S = 30  # at the most; the pauses differ, so that a fleet's watches do not all wake together
_DEAF_WAIT_S = 5  # watches poll only while announcements may be lost
_LONGEST_WAIT_S = 86_400


class StoredAnswers:
    """The source of the certificate service's answers on the aggregator."""

    def __init__(self, store: Store, clock: Clock, statements: Statements) -> None:
        self._store = store
        self._clock = clock
        self._statements = statements
        self._cache: dict[str, tuple[Sequence[Answer], Stated]] = {}
        self._change_count = 0
        self._watchers: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        store.listeners.append(self._on_change)

    def _on_change(self, subject: str) -> None:
        """Forget the answers that the store has announced as changed, and wake those who watch them."""
        if subject == WORK:
            return
        self._change_count += 1
        if subject == EVERY_NODE:
            self._cache.clear()
            affected = list(self._watchers)
        else:
            self._cache.pop(subject, None)
            affected = [subject, EVERY_NODE]
        for name in affected:
            for watcher in self._watchers.get(name, ()):
                watcher.set()

    async def scope(self, node: str, context: Context) -> str:
        """Return the node that a call is about. An agent may only ask about itself."""
        caller = peer.get()
        if caller.role != ROLE_AGENT:
            return node
        if node not in ("", caller.name):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{caller.name} may only ask about itself")
        return caller.name

    async def nodes(self, first: str) -> Sequence[str]:
        """Return the names of the nodes in order, from `first` on."""
        names = await published.nodes(self._store)
        return names[bisect.bisect_left(names, first) :]

    async def answers(self, node: str) -> Sequence[Answer]:
        await self._clock.catch_up()
        if self._store.hears_all and (cached := self._from_cache(node)):
            return cached
        change_count = self._change_count
        answers, stated = await self._statements.read(node)
        # If anything changed during the read, the answers may be from before a revocation.
        if answers and change_count == self._change_count:
            self._cache[node] = (answers, stated)
        return answers

    def _from_cache(self, node: str) -> Sequence[Answer] | None:
        """Return a node's cached answers with the newest statement, or None if they have to be read."""
        if node not in self._cache:
            return None
        answers, stated = self._cache[node]
        renewed = self._statements.renewed(stated)
        if renewed is None:
            return None
        if renewed is not stated:
            answers = with_statement(answers, renewed.envelope)
            self._cache[node] = (answers, renewed)
        return answers

    async def keys(self) -> Sequence[SigningKey]:
        return await keys.listed(self._store)

    async def updates(self, node: str, cursor: int, context: Context, *, statements: bool) -> AsyncIterator[Update]:
        """Yield what has changed since a cursor, and then every further change. An empty `node` means all nodes."""
        caller = peer.get()
        is_agent = caller.role == ROLE_AGENT
        is_first_round = True
        # The caller's own name is watched too, so that the stream ends when the caller is removed.
        with self._watching({node or EVERY_NODE, caller.name}) as wake:
            while True:
                wake.clear()
                await readmit(self._store, caller, context)
                await self._clock.catch_up()
                revision, changed = await published.since(self._store, node, cursor)
                signing_keys = await self.keys()
                for position, (name, ended) in enumerate(changed.items(), start=1):
                    # A node that changed twice comes once, in its later place, so only the end is safe to resume from.
                    is_last = position == len(changed)
                    # Never use the cache here. It may not yet have heard of what the cursor already covers.
                    answers, stated = await self._statements.read(name, for_its_agent=is_agent)
                    yield Update(
                        node=name,
                        answers=answers,
                        ended=ended,
                        keys=signing_keys,
                        cursor=revision if is_last else cursor,
                        caught_up=is_last,
                    )
                if statements and not changed:
                    _, stated = await self._statements.read(node, for_its_agent=is_agent)
                    yield Update(cursor=revision, caught_up=True, keys=signing_keys, statement=stated.envelope)
                elif is_first_round and not changed:
                    yield Update(cursor=revision, caught_up=True, keys=signing_keys)
                cursor = revision
                is_first_round = False
                if statements and self._store.hears_all:
                    async for renewed in self._renewals(stated, wake, caller):
                        yield Update(cursor=cursor, caught_up=True, statement=renewed.envelope)
                else:
                    await self._wait_for_change(wake, caller, _LONGEST_WAIT_S)

    async def _renewals(self, stated: Stated, wake: asyncio.Event, caller: Peer) -> AsyncIterator[Stated]:
        """Yield newer statements, with no read of the store, until there is a change or the caller has expired."""
        while True:
            await self._wait_for_change(wake, caller, _RENEW_EVERY_S * random.uniform(0.7, 1))
            if wake.is_set() or (caller.expires and caller.expires <= datetime.now(UTC)):
                return
            renewed = self._statements.renewed(stated)
            if renewed is None:
                return
            if renewed is not stated:
                stated = renewed
                yield stated

    @contextlib.contextmanager
    def _watching(self, subjects: set[str]) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever one of these subjects changes."""
        wake = asyncio.Event()
        for name in subjects:
            self._watchers[name].add(wake)
        try:
            yield wake
        finally:
            for name in subjects:
                self._watchers[name].discard(wake)
                if not self._watchers[name]:
                    del self._watchers[name]

    async def _wait_for_change(self, wake: asyncio.Event, caller: Peer, limit_s: float) -> None:
        """Wait for the event, but no longer than until the caller's identity expires."""
        if not self._store.hears_all:
            limit_s = _DEAF_WAIT_S
        if caller.expires:
            limit_s = min(limit_s, (caller.expires - datetime.now(UTC)).total_seconds())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                await wake.wait()
