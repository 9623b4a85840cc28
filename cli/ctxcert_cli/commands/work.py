"""`ctxcert policy` and `recertify`: what the fleet measures, and measuring it again."""

from pathlib import Path

import click

from ctxcert.errors import ConfigError
from ctxcert.text.units import format_tokens
from ctxcert_cli.commands.admin_options import admin_options, selector_options

_POLICY_FILE = click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))


@click.group(epilog="Example: ctxcert policy check policy.toml")
def policy() -> None:
    """The profiles that every cell is certified under. A new fleet has the built-in `agentic`."""


@policy.command(epilog="Example: ctxcert policy check policy.toml")
@_POLICY_FILE
@admin_options
def check(file: Path, state_dir: Path, as_json: bool) -> None:
    """Judge the stored evidence under FILE, and show what applying it would change."""
    _send_policy(file, state_dir, as_json, dry_run=True)


@policy.command(epilog="Example: ctxcert policy apply policy.toml")
@_POLICY_FILE
@admin_options
def apply(file: Path, state_dir: Path, as_json: bool) -> None:
    """Make the profiles in FILE the fleet's. Only what the stored evidence leaves open is measured."""
    _send_policy(file, state_dir, as_json, dry_run=False)


def _send_policy(file: Path, state_dir: Path, as_json: bool, dry_run: bool) -> None:
    from ctxcert.v1.admin_service_pb2 import ApplyPolicyRequest, ApplyPolicyResponse, PolicyChange
    from ctxcert_aggregator.policy.file import load_policy
    from ctxcert_cli.connect.admin_client import ask, print_table, printed_as_json, say

    profiles = load_policy(file)
    request = ApplyPolicyRequest(profiles=profiles.values(), dry_run=dry_run)
    answer = ask(state_dir, "ApplyPolicy", request, ApplyPolicyResponse)
    if printed_as_json(answer, as_json):
        return

    def row(change: PolicyChange) -> tuple[str, ...]:
        before = format_tokens(change.before_context) if change.HasField("before_context") else ""
        after = format_tokens(change.after_context) if change.HasField("after_context") else "to be measured"
        return change.node, change.model, change.latency_tier, before, "dropped" if change.dropped else after

    print_table(("node", "model", "profile", "before", "after"), map(row, answer.changes), "No certificate changes.")
    say("Nothing was applied." if dry_run else f"Applied. The fleet's profiles are: {', '.join(profiles)}.")


@click.command(
    epilog="""\b
Examples:
  ctxcert recertify --all --dry-run
  ctxcert recertify --node 'gpu-0*' --model qwen3-8b --now"""
)
@selector_options
@click.option("--all", "everything", is_flag=True, help="Every cell in the fleet.")
@click.option("--now", is_flag=True, help="Do not wait for a maintenance window. Live users still come first.")
@click.option("--dry-run", is_flag=True, help="Only list the cells, and estimate the time.")
@admin_options
def recertify(
    nodes: tuple[str, ...],
    labels: dict[str, str],
    models: tuple[str, ...],
    everything: bool,
    now: bool,
    dry_run: bool,
    state_dir: Path,
    as_json: bool,
) -> None:
    """Measure cells afresh. Their certificates stay valid meanwhile."""
    from ctxcert.v1.admin_service_pb2 import RecertifyRequest, RecertifyResponse, Selector
    from ctxcert_cli.connect.admin_client import ask, print_table, printed_as_json, say

    if everything == bool(nodes or labels or models):
        raise ConfigError("pass either --all, or any of --node, --label and --model")
    request = RecertifyRequest(selector=Selector(nodes=nodes, labels=labels, models=models), dry_run=dry_run, now=now)
    answer = ask(state_dir, "Recertify", request, RecertifyResponse)
    if printed_as_json(answer, as_json):
        return
    rows = [(c.node, c.model, _span(c.estimate_s) if c.HasField("estimate_s") else "unknown") for c in answer.cells]
    print_table(("node", "model", "last took"), rows, "")
    unknown = sum(not cell.HasField("estimate_s") for cell in answer.cells)
    say(f"Cells {'that would be queued' if dry_run else 'queued'}: {len(rows)}.")
    if unknown < len(rows):
        rest = f", nor the {unknown} never measured" if unknown else ""
        say(f"That takes about {_span(answer.estimate_s)}, not counting waits for windows and users{rest}.")


def _span(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
