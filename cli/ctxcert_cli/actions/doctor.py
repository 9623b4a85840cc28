"""`ctxcert doctor`: everything that an agent needs, checked as the agent's own user."""

import asyncio
import dataclasses
import json
import sys
from datetime import UTC, datetime
from pathlib import Path

import click

from ctxcert.errors import ExpectedError
from ctxcert.system.service import configure_logs
from ctxcert_agent.config import Settings, load_settings
from ctxcert_agent.runs.spool import Spool
from ctxcert_agent.uplink.credentials import Credentials
from ctxcert_cli.checks.host import check_cells, check_devices
from ctxcert_cli.checks.link import check_ca, check_link
from ctxcert_cli.checks.results import PROBLEM, CheckResult, ok, print_results, problem
from ctxcert_cli.connect.owner import become_owner


def doctor(config: Path, state_dir: Path, as_json: bool) -> None:
    become_owner(state_dir)
    configure_logs("critical")
    results = _check_everything(config, state_dir)
    if as_json:
        click.echo(json.dumps({"findings": [dataclasses.asdict(result) for result in results]}, indent=2))
    else:
        print_results(results)
    has_problem = any(result.level == PROBLEM for result in results)
    sys.exit(1 if has_problem else 0)


def _check_everything(config: Path, state_dir: Path) -> list[CheckResult]:
    try:
        settings = load_settings(config, state_dir)
        results = [ok("config", str(config))]
    except ExpectedError as error:
        settings = None
        fix = "Correct it; docs/reference/config.md lists the keys. `ctxcert agent join` writes a first one."
        results = [problem("config", str(error), fix)]
    results += check_devices(settings)
    if settings:
        results += asyncio.run(check_cells(settings, config))
    return results + _check_membership(state_dir, settings)


def _check_membership(state_dir: Path, settings: Settings | None) -> list[CheckResult]:
    """Check what an agent has once it has joined: its identity, its spool, and its link to the aggregator."""
    addresses = settings.aggregator if settings else None
    try:
        identity = Credentials(state_dir, addresses).identity
    except ExpectedError as error:
        return [problem("tls", error.problem, _as_sentence(error.fix))]
    results = []
    if blocked_reason := Spool(state_dir).blocked_reason():
        results.append(problem("spool", blocked_reason, "Free some space."))
    results.append(check_ca(identity, datetime.now(UTC)))
    return results + asyncio.run(check_link(identity, state_dir))


def _as_sentence(clause: str) -> str:
    if not clause:
        return ""
    return f"{clause[0].upper()}{clause[1:]}."
