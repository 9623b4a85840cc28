"""`ctxcert policy`."""

from pathlib import Path

from ctxcert.text.units import format_tokens
from ctxcert.v1.admin_service_pb2 import ApplyPolicyRequest, ApplyPolicyResponse, PolicyChange
from ctxcert_aggregator.policy.file import load_policy
from ctxcert_cli.connect import admin_client
from ctxcert_cli.terminal.printing import print_json, print_table, say


def check(file: Path, state_dir: Path, as_json: bool) -> None:
    _send(file, state_dir, as_json, dry_run=True)


def apply(file: Path, state_dir: Path, as_json: bool) -> None:
    _send(file, state_dir, as_json, dry_run=False)


def _send(file: Path, state_dir: Path, as_json: bool, *, dry_run: bool) -> None:
    profiles = load_policy(file)
    request = ApplyPolicyRequest(profiles=profiles.values(), dry_run=dry_run)
    response = admin_client.ask(state_dir, "ApplyPolicy", request, ApplyPolicyResponse)
    if as_json:
        print_json(response)
        return
    rows = [_row(change) for change in response.changes]
    print_table(("node", "model", "profile", "before", "after"), rows, if_empty="No certificate changes.")
    if dry_run:
        say("Nothing was applied.")
    else:
        say(f"Applied. The fleet's profiles are: {', '.join(profiles)}.")


def _row(change: PolicyChange) -> tuple[str, ...]:
    before = format_tokens(change.before_context) if change.HasField("before_context") else ""
    if change.dropped:
        after = "dropped"
    elif change.HasField("after_context"):
        after = format_tokens(change.after_context)
    else:
        after = "to be measured"
    return change.node, change.model, change.latency_tier, before, after
