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
    """Log to stderr, as JSON lines unless it is a terminal."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            *_renderers(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Stderr(),
    )


def _renderers() -> list[Processor]:
    if not sys.stderr.isatty():
        return [JSONRenderer()]
    # Names come from other programs. As reprs, they cannot send control codes to the terminal.
    console = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"), repr_native_str=True)
    return [_escape_traceback, console]


def _escape_traceback(_logger: object, _level: str, event: EventDict) -> EventDict:
    """Escape and indent a traceback. It may quote another program, whose lines must not look like log entries."""
    if "exception" in event:
        text = "".join(_escaped(character) for character in event["exception"])
        event["exception"] = textwrap.indent(text, "  ")
    return event


def _escaped(character: str) -> str:
    if character.isprintable() or character == "\n":
        return character
    return ascii(character).strip("'")


class _Stderr:
    """A logger that writes each line straight to stderr."""

    def write(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a log on a full disk must not stop the service
            os.write(2, line.encode(errors="replace") + b"\n")

    debug = info = warning = error = critical = write


async def run_together(*work: Coroutine[None, None, None]) -> None:
    """Run coroutines side by side. The first error ends them all, and is raised as itself and not in a group."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for coroutine in work:
                tasks.create_task(coroutine)
    except ExceptionGroup as group:
        first = group.exceptions[0]
        raise first from first.__cause__


async def report_to_systemd() -> None:
    """Say that we are ready, then feed the watchdog from the event loop, so that a stuck loop is restarted."""
    address = os.environ.pop("NOTIFY_SOCKET", "")  # removed, so that child processes cannot report as us
    watchdog_s = int(os.environ.pop("WATCHDOG_USEC", 0)) / 1e6
    if not address:
        return
    _notify(address, b"READY=1")
    if not watchdog_s:
        return
    while True:
        _notify(address, b"WATCHDOG=1")
        await asyncio.sleep(watchdog_s / 3)


def _notify(address: str, message: bytes) -> None:
    if address.startswith("@"):  # systemd's way to write an abstract socket
        address = "\0" + address.removeprefix("@")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, contextlib.suppress(OSError):
        channel.sendto(message, socket.MSG_DONTWAIT, address)
