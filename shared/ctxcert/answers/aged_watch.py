"""A watch with a maximum age. It says that an answer is outdated when its source has fallen silent."""

import asyncio
import functools
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, timedelta

from ctxcert.answers import freshness
from ctxcert.system import wall_clock
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2 import Update

_WAKE_MARGIN_S = 0.01  # so that the timer does not fire just before the age is reached


async def held_to_age(
    updates: AsyncIterator[Update], node: str, answers: Sequence[Answer], max_age_s: float
) -> AsyncIterator[Update]:
    """Yield all of a node's answers after each update, and whenever the statement on one grows too old.

    `answers` are those at the start, since a watch that resumes is not sent them unless they have changed.
    """
    last = Update()
    arrival = asyncio.ensure_future(anext(updates, None))
    next_outdated = None
    try:
        while True:
            await wall_clock.wait_until(next_outdated, functools.partial(asyncio.wait, [arrival]))
            if arrival.done():
                update = arrival.result()
                if update is None:
                    return
                arrival = asyncio.ensure_future(anext(updates, None))
                if update.node:
                    answers = update.answers
                elif update.HasField("statement"):
                    answers = freshness.with_statement(answers, update.statement)
                last = Update(ended=update.ended, cursor=update.cursor, keys=update.keys or last.keys)
            else:
                last.ClearField("ended")
            now = datetime.now(UTC)
            held = [freshness.held_to_age(answer, max_age_s, now) for answer in answers]
            yield Update(node=node, answers=held, ended=last.ended, cursor=last.cursor, caught_up=True, keys=last.keys)
            next_outdated = _next_outdated(held, max_age_s)
    finally:
        arrival.cancel()


def _next_outdated(answers: Sequence[Answer], max_age_s: float) -> datetime | None:
    dates = [answer.stated_at.ToDatetime(UTC) for answer in answers if answer.HasField("stated_at")]
    if not dates:
        return None
    return min(dates) + timedelta(seconds=max_age_s + _WAKE_MARGIN_S)
