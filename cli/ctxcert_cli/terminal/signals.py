"""Ending a long command cleanly."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import TypeVar

T = TypeVar("T")


async def until_signalled(work: Coroutine[None, None, T]) -> T | signal.Signals:
    """A second signal changes nothing, so that the clean-up which ends the children is never cut short."""
    task, received = asyncio.create_task(work), list[signal.Signals]()

    def stop(number: signal.Signals) -> None:
        if not received:
            received.append(number)
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup is respected
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    return received[0] if received and task.cancelled() else task.result()
