"""The aggregator's own clock: noticing that it has jumped, and keeping the store in step with it."""

import asyncio
import math
import time
from datetime import UTC, datetime, timedelta

import structlog

from ctxcert.answers.freshness import AHEAD_TOLERANCE_S
from ctxcert_aggregator.store import clocks
from ctxcert_aggregator.store.db.core import Store, StoreFailed

log = structlog.get_logger()

_LOOK_EVERY_S = 1
_SETTLE_EVERY_S = 60  # a record may be issued meanwhile that expires sooner, or by a replica with another clock


def _offset_s() -> float:
    """Return the wall clock less the monotonic one. It changes only when the clock is set, or the host has slept."""
    return time.time() - time.monotonic()


class Clock:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._believed_offset_s = _offset_s()
        self._settled_offset_s = self._believed_offset_s
        self._jumped_at = datetime.now(UTC)
        self._settle_at = -math.inf  # in seconds since the epoch
        self._settling = asyncio.Lock()

    def _jump_s(self) -> float:
        """Return how far the clock has jumped ahead since it was last believed. A jump back is negative."""
        return _offset_s() - self._believed_offset_s

    def cautious_now(self) -> datetime:
        """Return the time, without any jump ahead that the nodes have not confirmed.

        A statement that is dated too early is only refused. One that is dated too late would pass for fresh later on.
        """
        now = datetime.now(UTC)
        return now - timedelta(seconds=max(0, self._jump_s()))

    async def ask_the_nodes(self) -> None:
        """Believe a jump if it is small, or if more nodes have since reported the new time than the old one."""
        await self.settle_if_due()  # which notes when it jumped
        offset_s = _offset_s()
        jump_s = offset_s - self._believed_offset_s
        if abs(jump_s) > AHEAD_TOLERANCE_S:
            leads_s = await clocks.leads_s(self._store, self._jumped_at, datetime.now(UTC))
            agreeing = [lead_s for lead_s in leads_s if abs(lead_s) < abs(jump_s) / 2]
            disputing = [lead_s for lead_s in leads_s if abs(lead_s - jump_s) < abs(jump_s) / 2]
            if len(agreeing) <= len(disputing):
                return
            log.info("the nodes confirm the clock's jump", jump_s=round(jump_s))
        self._believed_offset_s = offset_s

    async def keep_settling(self) -> None:
        """Runs until cancelled."""
        while True:
            await self.settle_if_due()
            await asyncio.sleep(_LOOK_EVERY_S)

    def _has_jumped(self) -> bool:
        return abs(_offset_s() - self._settled_offset_s) > AHEAD_TOLERANCE_S

    def _is_due(self) -> bool:
        return time.time() >= self._settle_at or self._has_jumped()

    async def settle_if_due(self) -> None:
        """Bring the store in step after an expiry or a jump, and now and then. Otherwise return at once."""
        if not self._is_due():
            return
        async with self._settling:
            if self._is_due():
                await self._settle()

    async def _settle(self) -> None:
        offset_s = _offset_s()
        now = datetime.now(UTC)
        if self._has_jumped():
            log.warning("the clock has jumped", jump_s=round(offset_s - self._settled_offset_s))
            self._jumped_at = now
        settle_at = now.timestamp() + _SETTLE_EVERY_S
        try:
            if next_expiry := await clocks.settle(self._store, now):
                settle_at = min(settle_at, next_expiry.timestamp())
        except StoreFailed as error:
            log.error("expiries not announced", error=str(error))
        self._settled_offset_s = offset_s
        self._settle_at = settle_at

    async def catch_up(self) -> None:
        """Settle before a reader is answered, if the clock has jumped. Otherwise readers wait for no write."""
        if self._has_jumped():
            await self.settle_if_due()
