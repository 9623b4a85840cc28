"""`ctxcert certify`: running it, printing the record, and the exit status."""

import asyncio
import contextlib
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

import click

from ctxcert.answers.lifecycle import claim_of
from ctxcert.errors import CannotMeasure, ConfigError
from ctxcert.system.service import configure_logs
from ctxcert.text.printable import printable
from ctxcert.v1.control_service_pb2 import CertifyRequest, Progress
from ctxcert.v1.record_pb2 import VERDICT_FAIL, VERDICT_PASS, Record
from ctxcert.v1.sample_pb2 import ERROR_KIND_OUT_OF_TIME
from ctxcert_agent.target import Target
from ctxcert_aggregator.judge.record.reservations import CUT_SHORT
from ctxcert_aggregator.judge.record.tiers import is_too_small
from ctxcert_cli.certify import certifiable, dry_run, first_run, local
from ctxcert_cli.certify.request import Options, request_for, target_for
from ctxcert_cli.certify.users import Outcome, certify_each, requests_for
from ctxcert_cli.demo.setup import demo_target
from ctxcert_cli.terminal import output
from ctxcert_cli.terminal.plan import print_plans
from ctxcert_cli.terminal.printing import print_json, print_json_list
from ctxcert_cli.terminal.progress import Display
from ctxcert_cli.terminal.record import print_record, reservation_lines, verdict_line
from ctxcert_cli.terminal.signals import until_signalled


def certify(**options: Any) -> None:
    configure_logs("error")
    parsed = Options(**options)
    request = request_for(parsed)
    with first_run.offering_models():
        if parsed.dry_run:
            _plan_and_print(parsed, requests_for(request, parsed.users))
        else:
            sys.exit(certify_each(parsed, request, _certify_and_print))


def _checked_target(options: Options, request: CertifyRequest) -> Target:
    """Return what is to be measured, unless contenox is missing or the options could never give what they ask."""
    target = target_for(options)
    if first_run.lacks_contenox(options, target):
        raise asyncio.run(first_run.no_contenox(options, request.profile, target))
    if options.require_certified:
        certifiable.check_request(request, target)
    return target


def _certify_and_print(options: Options, request: CertifyRequest) -> Outcome:
    """Measure, print the record, and return it with the exit status."""
    target = _checked_target(options, request)
    if options.report:  # refuse a bad name now, not after an hour of measuring
        output.format_of(options.report)
        output.check_writable(options.report)
    with Display(request) as display:
        result = asyncio.run(until_signalled(_measure(options, target, request, display)))
    if isinstance(result, signal.Signals):
        click.echo(f"Stopped. The {display.samples_taken} samples taken are kept in {options.state_dir}.", err=True)
        return Outcome(128 + result, None)
    report_error = None
    if options.report:
        report_error = _try_to_write_report(result, options.report, options.state_dir)
    if options.as_json:
        if len(options.users or ()) <= 1:  # several records are printed together, as one list
            print_json(result)
        for line in [*reservation_lines(result), verdict_line(result)]:
            click.echo(printable(line), err=True)
    else:
        print_record(result)
    if options.fresh and result.interruption.kind == ERROR_KIND_OUT_OF_TIME:
        click.echo("Leave out --fresh to resume it.", err=True)
    status = exit_status(result, options.require or 1, must_be_certified=options.require_certified)
    if report_error:
        click.echo(printable(f"ctxcert: {report_error}"), err=True)
        status = status or ConfigError.exit_status
    return Outcome(status, result)


def _plan_and_print(options: Options, requests: list[CertifyRequest]) -> None:
    """Print the plan for each number of users."""
    target = _checked_target(options, requests[0])
    target = asyncio.run(first_run.complete(options, requests[0].profile, target, Display(requests[0]).say))
    plans = [asyncio.run(dry_run.plan(target, request, options.state_dir)) for request in requests]
    if not options.as_json:
        print_plans(plans, options.max_time)
    elif len(plans) == 1:
        print_json(plans[0])
    else:
        print_json_list(plans)


async def _measure(options: Options, target: Target, request: CertifyRequest, display: Display) -> Record:
    def on_progress(progress: Progress) -> None:
        if options.require_certified and progress.HasField("started"):
            certifiable.check_cell(progress.started.cell)
        display.show(progress)

    async with contextlib.AsyncExitStack() as stack:
        if options.demo:
            target = await stack.enter_async_context(demo_target(target, request.profile, display.say))
        else:
            target = await first_run.complete(options, request.profile, target, display.say)
        return await local.certify(target, request, options.state_dir, on_progress)


def _try_to_write_report(record: Record, path: Path, state_dir: Path) -> str | None:
    """Write the report, or return what went wrong. No failure here may keep the record from being printed."""
    try:
        from ctxcert_cli.certify.report import write_report  # it loads jinja2, which only --report needs

        write_report(record, path)
    except Exception as error:
        cause = str(error) if isinstance(error, ConfigError) else repr(error)
        command = f"ctxcert report local:{record.sequence} --state-dir {shlex.quote(str(state_dir))} --output FILE"
        return f"{cause}. The record is kept; `{command}` writes it up."
    return None


def exit_status(record: Record, required_tokens: int, *, must_be_certified: bool = False) -> int:
    """Return 0 if the record gives the required context, 1 if a refused tier rules that out, and otherwise 3."""
    if must_be_certified and record.provisional_context >= required_tokens:
        lacks_only_time = [reservation.code for reservation in record.reservations] == [CUT_SHORT]
        return CannotMeasure.exit_status if lacks_only_time else 1
    if claim_of(record) >= required_tokens:
        return 0
    passed_tokens = 0
    tiers = [tier for tier in record.tiers if not is_too_small(tier)]
    if not tiers:
        return 1
    for tier in tiers:
        # A tier that is too close to call, or forecast to be late, was measured and did not pass.
        was_refused = tier.verdict == VERDICT_FAIL or any(gate.code for gate in tier.gates)
        if was_refused and passed_tokens < required_tokens:
            return 1
        if tier.verdict != VERDICT_PASS:
            break
        passed_tokens = tier.tokens
    return CannotMeasure.exit_status
