"""Being a service: logs, tasks that live and die together, and telling systemd that we are ready and alive."""

import asyncio
import contextlib
import os
import socket
import sys
import textwrap
from collections.abc import Coroutine

import structlog
from structlog.processors import JSONRenderer
from structlog.typing import EventDict, Processor


def configure_logs(level: str) -> None:
    """JSON lines, except on a terminal."""
    # Names come from other programs. As reprs, they cannot steer the terminal.
    console = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"), repr_native_str=True)
    renderers: list[Processor] = [_escape_traceback, console] if sys.stderr.isatty() else [JSONRenderer()]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )


def _escape_traceback(_logger: object, _level: str, event: EventDict) -> EventDict:
    """An error's message may quote another program. Indented, a line of that cannot pass for an entry."""
    if "exception" in event:
        text = "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in event["exception"])
        event["exception"] = textwrap.indent(text, "  ")
    return event


class _Stderr:
    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a log on a full disk must not stop the service
            os.write(2, line.encode(errors="replace") + b"\n")

    debug = info = warning = error = critical = write


async def run_together(*work: Coroutine[None, None, None]) -> None:
    """The first error ends them all, and is raised as itself and not in a group."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except ExceptionGroup as group:
        raise group.exceptions[0] from group.exceptions[0].__cause__


async def report_to_systemd() -> None:
    """Say that we are ready, then feed the watchdog from the event loop, so that a stuck loop is restarted."""
    address = os.environ.pop("NOTIFY_SOCKET", "")  # children must not speak for us
    watchdog_s = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6
    if address:
        _notify(address, b"READY=1")
    while address and watchdog_s:
        _notify(address, b"WATCHDOG=1")
        await asyncio.sleep(watchdog_s / 3)


def _notify(address: str, message: bytes) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
        channel.sendto(message, socket.MSG_DONTWAIT, "\0" + address[1:] if address.startswith("@") else address)
