"""Ending a long command cleanly."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import TypeVar

T = TypeVar("T")


async def until_signalled(work: Coroutine[None, None, T]) -> T | signal.Signals:
    """Run `work` and return its result, or cancel it on a signal and return that signal.

    A second signal changes nothing, so that the clean-up which ends the child processes is never cut short.
    """
    task = asyncio.create_task(work)
    received: signal.Signals | None = None

    def stop(number: signal.Signals) -> None:
        nonlocal received
        if received is None:
            received = number
            task.cancel()

    handled = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup is respected
        handled.append(signal.SIGHUP)
    for number in handled:
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if received is not None and task.cancelled():
        return received
    return task.result()
