"""`ctxcert nodes`."""

from datetime import UTC
from pathlib import Path

from ctxcert.messages import label
from ctxcert.text.times import format_moment
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.identity_service_pb2 import ROLE_AGENT, Role
from ctxcert_cli.connect import admin_client
from ctxcert_cli.terminal.printing import print_json, print_table, say

_HEADINGS = ("name", "role", "state", "cells", "due", "version", "last report", "last spot check", "labels", "flags")


def list_nodes(everything: bool, state_dir: Path, as_json: bool) -> None:
    response = admin_client.ask(state_dir, "ListNodes", pb.ListNodesRequest(all=everything), pb.ListNodesResponse)
    if as_json:
        print_json(response)
        return
    rows = [_row(node) for node in response.nodes]
    print_table(_HEADINGS, rows, if_empty="Nobody has joined yet; start with `ctxcert token create`.")
    for node in response.nodes:
        _print_remarks(node)
    if response.capacity_warning:
        say(response.capacity_warning)


def _row(node: pb.Node) -> tuple[object, ...]:
    last_report = format_moment(node.seen_at) if node.HasField("seen_at") else ""
    labels = ",".join(f"{key}={value}" for key, value in sorted(node.labels.items()))
    flags = ",".join(dict.fromkeys(flag.code for flag in node.flags))
    role = label(Role, node.role)
    times = (last_report, _last_spot_check(node))
    return node.name, role, _state(node), node.cells, len(node.jobs), node.version, *times, labels, flags


def _state(node: pb.Node) -> str:
    if node.role != ROLE_AGENT or node.state != pb.NODE_STATE_ACTIVE:
        return label(pb.NodeState, node.state)
    if any(not job.waiting for job in node.jobs):
        return "measuring"
    return "connected" if node.connected else "offline"


def _print_remarks(node: pb.Node) -> None:
    """Print why a node's jobs wait, with one line for each reason, why spot checks are skipped, and its flags."""
    for reason in dict.fromkeys(job.waiting for job in node.jobs if job.waiting):
        models = dict.fromkeys(job.model for job in node.jobs if job.waiting == reason)
        say(f"{node.name}: {', '.join(models)} waits: {reason}")
    for status in node.spot_checks:
        if status.skipped_because:
            since = format_moment(status.skipped_since)
            say(f"{node.name}: {status.model} has had no spot check since {since}: {status.skipped_because}")
    for flag in node.flags:
        say(f"{node.name}: {flag.code}: {flag.sentence}")


def _last_spot_check(node: pb.Node) -> str:
    taken = [status.last_taken_at.ToDatetime(UTC) for status in node.spot_checks if status.HasField("last_taken_at")]
    return format_moment(max(taken)) if taken else ""


def pause(name: str, state_dir: Path, as_json: bool) -> None:
    _set_state(name, pb.NODE_STATE_PAUSED, state_dir, as_json)


def resume(name: str, state_dir: Path, as_json: bool) -> None:
    _set_state(name, pb.NODE_STATE_ACTIVE, state_dir, as_json)


def remove(name: str, state_dir: Path, as_json: bool) -> None:
    _set_state(name, pb.NODE_STATE_REMOVED, state_dir, as_json)


def _set_state(name: str, state: pb.NodeState.ValueType, state_dir: Path, as_json: bool) -> None:
    node = admin_client.ask(state_dir, "SetNodeState", pb.SetNodeStateRequest(name=name, state=state), pb.Node)
    if as_json:
        print_json(node)
    else:
        say(f"{name} is {label(pb.NodeState, state)}.")
