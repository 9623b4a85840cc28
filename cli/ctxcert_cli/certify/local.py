"""One machine as a fleet of one: an aggregator and an agent, over real gRPC on a private socket."""

import asyncio
import contextlib
import shlex
import signal
import socket
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import click
import grpc

from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.messages import to_json
from ctxcert.system.service import configure_logs
from ctxcert.v1.certificate_pb2 import STATUS_VALID
from ctxcert.v1.control_service_pb2 import CertifyRequest, Progress
from ctxcert.v1.control_service_pb2_grpc import ControlServiceStub
from ctxcert.v1.policy_pb2 import LEVEL_FULL, LEVEL_QUICK
from ctxcert.v1.record_pb2 import VERDICT_FAIL, VERDICT_PASS, Record
from ctxcert_agent import daemon
from ctxcert_agent.cells.discovery import find_backend
from ctxcert_agent.target import Target
from ctxcert_aggregator import local as private
from ctxcert_aggregator.report.text import printable
from ctxcert_cli.certify.request import Options, profile_for, target_for
from ctxcert_cli.demo.setup import demo_target
from ctxcert_cli.terminal import output
from ctxcert_cli.terminal.progress import Display
from ctxcert_cli.terminal.record import print_record
from ctxcert_cli.terminal.signals import until_signalled


def certify_here(options: Options) -> int:
    configure_logs("error")
    quick = options.level == "quick" or (options.level is None and options.demo)
    request = CertifyRequest(
        node=socket.gethostname(),
        profile=profile_for(options),
        level=LEVEL_QUICK if quick else LEVEL_FULL,
        fresh=options.fresh,
    )
    target = target_for(options)
    if options.report:
        output.format_of(options.report)
        output.check_writable(options.report)
    with Display(request) as display:
        result = asyncio.run(until_signalled(_certify(options, target, request, display)))
    if isinstance(result, signal.Signals):
        click.echo(f"Stopped. The {display.samples_taken} samples taken are kept in {options.state_dir}.", err=True)
        return 128 + result
    unwritten = options.report and _write_report(result, options.report, options.state_dir)
    if options.as_json:
        click.echo(to_json(result))
        click.echo(printable(result.summary), err=True)
    else:
        print_record(result)
    if unwritten:
        click.echo(printable(f"ctxcert: {unwritten}"), err=True)
    return exit_status(result, options.require or 1) or (ConfigError.exit_status if unwritten else 0)


def _write_report(record: Record, path: Path, state_dir: Path) -> str | None:
    """Gives what went wrong. That is never allowed to keep the result from being printed."""
    try:
        from ctxcert_aggregator.report.formats import FORMATS
        from ctxcert_aggregator.report.view import RecordView
        from ctxcert_cli.connect.sources import UNWATCHED

        finding = RecordView(record, datetime.now(UTC), STATUS_VALID, caveat=UNWATCHED)
        output.write(path, FORMATS[output.format_of(path)][0](finding))
    except Exception as error:
        again = f"ctxcert report local:{record.sequence} --state-dir {shlex.quote(str(state_dir))} --output FILE"
        return (
            f"{error if isinstance(error, ConfigError) else repr(error)}. The record is kept; `{again}` writes it up."
        )
    click.echo(printable(f"Wrote {path}."), err=True)
    return None


def exit_status(record: Record, required: int) -> int:
    if max(record.certified_context, record.provisional_context) >= required:
        return 0
    stopped = next((tier for tier in record.tiers if tier.verdict != VERDICT_PASS), None)
    below = max((tier.tokens for tier in record.tiers if stopped and tier.tokens < stopped.tokens), default=0)
    return 1 if stopped and stopped.verdict == VERDICT_FAIL and below < required else 3


async def _certify(options: Options, target: Target, request: CertifyRequest, display: Display) -> Record:
    async with contextlib.AsyncExitStack() as stack:
        if options.demo:
            target = await stack.enter_async_context(demo_target(target, request.profile, display.say))
        elif not target.url:
            target = await find_backend(target)
            display.say(f"Found {target.backend} at {target.url}.")
        return await certify(target, request, options.state_dir, display.show)


async def certify(
    target: Target, request: CertifyRequest, state_dir: Path, on_progress: Callable[[Progress], None]
) -> Record:
    with tempfile.TemporaryDirectory(prefix="ctxcert-") as folder:
        path = Path(folder) / "socket"
        address = f"unix:{path}"
        tasks: list[asyncio.Task[Record | None]] = [asyncio.create_task(private.run(path, state_dir))]
        try:
            while not path.exists() and not tasks[0].done():
                await asyncio.sleep(0.005)
            if not tasks[0].done():
                tasks.append(asyncio.create_task(daemon.run_private(request.node, target, address, state_dir)))
                tasks.append(asyncio.create_task(_follow(address, request, on_progress)))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            result = next(task for task in tasks if task.done()).result()
        finally:
            for task in reversed(tasks):  # the agent's children end before the store closes
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
    if not isinstance(result, Record):
        raise CannotMeasure("the agent stopped before the record was issued")
    return result


async def _follow(address: str, request: CertifyRequest, on_progress: Callable[[Progress], None]) -> Record | None:
    try:
        async with grpc.aio.insecure_channel(address) as channel:
            async for progress in ControlServiceStub(channel).Certify(request, wait_for_ready=True):
                on_progress(progress)
                if progress.HasField("record"):
                    return progress.record
    except grpc.aio.AioRpcError as error:
        raise CannotMeasure(error.details() or "") from None
    return None
