"""What the certificate service answers from on the aggregator: the store, through a cache that the store empties."""

import asyncio
import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

import grpc
import structlog

from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2 import Update
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT
from ctxcert_aggregator.rpc.access import Context, Peer, peer, readmit
from ctxcert_aggregator.store import keys, published
from ctxcert_aggregator.store.db.core import EVERY_NODE, WORK, Store, StoreFailed

log = structlog.get_logger()

_LONGEST_SLEEP_S = 60  # a record may be issued meanwhile that expires sooner
_DEAF_WAIT_S = 5  # watches poll only while announcements may be lost


class Directory:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._answers: dict[str, Sequence[Answer]] = {}
        self._changes = 0
        self._watchers: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        store.listeners.append(self._changed)

    def _changed(self, node: str) -> None:
        if node == WORK:
            return
        self._changes += 1
        if node == EVERY_NODE:
            self._answers.clear()
        self._answers.pop(node, None)
        for name in list(self._watchers) if node == EVERY_NODE else (node, EVERY_NODE):
            for watcher in self._watchers.get(name, ()):
                watcher.set()

    async def scope(self, node: str, context: Context) -> str:
        caller = peer.get()
        if caller.role != ROLE_AGENT:
            return node
        if node not in ("", caller.name):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, f"{caller.name} may only ask about itself")
        return caller.name

    async def nodes(self, first: str) -> Sequence[str]:
        names = await published.nodes(self._store)
        return names[bisect.bisect_left(names, first) :]

    async def answers(self, node: str) -> Sequence[Answer]:
        if self._store.hears_all and (found := self._answers.get(node)):
            return found
        changes = self._changes
        found = await published.answers(self._store, node, datetime.now(UTC))
        if found and changes == self._changes:  # or they may be from before a revocation
            self._answers[node] = found
        return found

    async def keys(self) -> Sequence[SigningKey]:
        return await keys.listed(self._store)

    async def updates(self, node: str, cursor: int, context: Context) -> AsyncIterator[Update]:
        caller, wake, first = peer.get(), asyncio.Event(), True
        subjects = {node or EVERY_NODE, caller.name}  # the caller may be removed
        for name in subjects:
            self._watchers[name].add(wake)
        try:
            while True:
                wake.clear()
                await readmit(self._store, caller, context)
                revision, changed = await published.since(self._store, node, cursor)
                signing_keys = await self.keys()
                for position, (name, ended) in enumerate(changed.items(), 1):
                    # A node that changed twice comes once, in its later place, so only the end is safe to resume from.
                    last = position == len(changed)
                    where = {"cursor": revision if last else cursor, "caught_up": last}
                    # Never from the cache, which may not yet have heard of what the cursor already covers.
                    answers = await published.answers(self._store, name, datetime.now(UTC))
                    yield Update(node=name, answers=answers, ended=ended, keys=signing_keys, **where)  # type: ignore[arg-type]
                if first and not changed:
                    yield Update(cursor=revision, caught_up=True, keys=signing_keys)
                cursor, first = revision, False
                await _until(wake, caller, math.inf if self._store.hears_all else _DEAF_WAIT_S)
        finally:
            for name in subjects:
                self._watchers[name].discard(wake)
                if not self._watchers[name]:
                    del self._watchers[name]

    async def announce_expiries(self) -> None:
        while True:
            sleep_s: float = _LONGEST_SLEEP_S
            try:
                if due := await published.announce_expiries(self._store, datetime.now(UTC)):
                    sleep_s = min(sleep_s, (due - datetime.now(UTC)).total_seconds() + 0.01)
            except StoreFailed as error:
                log.error("expiries not announced", error=str(error))
            await asyncio.sleep(sleep_s)


async def _until(wake: asyncio.Event, caller: Peer, limit_s: float) -> None:
    left_s = (caller.expires - datetime.now(UTC)).total_seconds() if caller.expires else limit_s
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(min(limit_s, left_s, 86_400)):
            await wake.wait()
