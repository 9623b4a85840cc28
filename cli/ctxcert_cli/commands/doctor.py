"""`ctxcert doctor`: everything that an agent needs, checked as the agent's own user."""

import sys
from pathlib import Path

import click

from ctxcert.errors import ExpectedError
from ctxcert_cli.connect.paths import become_owner, config_option, state_option


@click.command(epilog="Example: sudo ctxcert doctor\n\nExit status: 0 no problem was found, 1 one was.")
@config_option("agent")
@state_option("agent")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(config: Path, state_dir: Path, as_json: bool) -> None:
    """Check this host's agent: config, devices, contenox, backends, aggregator, TLS and clock."""
    become_owner(state_dir, of_agent=True)

    import asyncio
    import dataclasses
    import json

    from ctxcert.system.service import configure_logs
    from ctxcert_agent.config import load_settings
    from ctxcert_agent.runs.spool import Spool
    from ctxcert_agent.uplink.credentials import Credentials
    from ctxcert_cli.checks import host
    from ctxcert_cli.checks.host import OK, PROBLEM, CheckResult

    configure_logs("critical")
    try:
        settings = load_settings(config, state_dir)
        findings = [CheckResult("config", OK, str(config))]
    except ExpectedError as error:
        fix = "Correct it; docs/fleet.md lists the keys. `ctxcert agent join` writes a first one."
        settings, findings = None, [CheckResult("config", PROBLEM, str(error), fix)]
    findings += host.devices(settings)
    findings += asyncio.run(host.cells(settings, config)) if settings else []
    try:
        identity = Credentials(state_dir, settings.aggregator if settings else None).identity
    except ExpectedError as error:
        text, _, fix = str(error).rpartition("; ")
        findings.append(CheckResult("tls", PROBLEM, text, f"{fix[0].upper()}{fix[1:]}."))
    else:
        if hindrance := Spool(state_dir).hindrance():
            findings.append(CheckResult("spool", PROBLEM, hindrance, "Free some space."))
        findings += asyncio.run(host.link(identity))
    if as_json:
        click.echo(json.dumps({"findings": [dataclasses.asdict(finding) for finding in findings]}, indent=2))
    else:
        host.show(findings)
    sys.exit(any(finding.level == PROBLEM for finding in findings))
