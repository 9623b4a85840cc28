"""`ctxcert nodes`."""

from pathlib import Path

import click

from ctxcert_cli.commands.admin_options import admin_options


@click.group(epilog="Example: ctxcert nodes list")
def nodes() -> None:
    """The fleet's hosts, and the people and programs that have joined."""


@nodes.command(name="list", epilog="Example: ctxcert nodes list --json")
@click.option("--all", "everything", is_flag=True, help="Also those that were removed.")
@admin_options
def list_nodes(everything: bool, state_dir: Path, as_json: bool) -> None:
    """List them, with what is running, why the rest waits, and what needs a look."""
    from ctxcert.messages import label
    from ctxcert.text.times import format_moment
    from ctxcert.v1.admin_service_pb2 import NODE_STATE_ACTIVE, ListNodesRequest, ListNodesResponse, Node, NodeState
    from ctxcert.v1.identity_service_pb2 import ROLE_AGENT, Role
    from ctxcert_cli.connect.admin_client import ask, print_table, printed_as_json, say

    listed = ask(state_dir, "ListNodes", ListNodesRequest(all=everything), ListNodesResponse)
    if printed_as_json(listed, as_json):
        return

    def row(node: Node) -> tuple[object, ...]:
        state = label(NodeState, node.state)
        if node.role == ROLE_AGENT and node.state == NODE_STATE_ACTIVE:
            running = any(not job.waiting for job in node.jobs)
            state = "measuring" if running else "connected" if node.connected else "offline"
        seen = format_moment(node.seen_at) if node.HasField("seen_at") else ""
        labels = ",".join(f"{key}={value}" for key, value in sorted(node.labels.items()))
        flags = ",".join(dict.fromkeys(flag.code for flag in node.flags))
        return node.name, label(Role, node.role), state, node.cells, len(node.jobs), node.version, seen, labels, flags

    headings = ("name", "role", "state", "cells", "due", "version", "last report", "labels", "flags")
    print_table(headings, map(row, listed.nodes), "Nobody has joined yet; start with `ctxcert token create`.")
    for node in listed.nodes:
        for reason in dict.fromkeys(job.waiting for job in node.jobs if job.waiting):
            models = ", ".join(dict.fromkeys(job.model for job in node.jobs if job.waiting == reason))
            say(f"{node.name}: {models} waits: {reason}")
        for flag in node.flags:
            say(f"{node.name}: {flag.code}: {flag.sentence}")


def _set_state(name: str, state: str, state_dir: Path, as_json: bool, outcome: str) -> None:
    from ctxcert.v1.admin_service_pb2 import Node, NodeState, SetNodeStateRequest
    from ctxcert_cli.connect.admin_client import ask, printed_as_json, say

    request = SetNodeStateRequest(name=name, state=NodeState.Value(f"NODE_STATE_{state}"))
    if not printed_as_json(ask(state_dir, "SetNodeState", request, Node), as_json):
        say(f"{name} {outcome}.")


@nodes.command(epilog="Example: ctxcert nodes pause gpu-07")
@click.argument("name")
@admin_options
def pause(name: str, state_dir: Path, as_json: bool) -> None:
    """Stop a node's run and give it no more. Its checks go on."""
    _set_state(name, "PAUSED", state_dir, as_json, "is paused")


@nodes.command(epilog="Example: ctxcert nodes resume gpu-07")
@click.argument("name")
@admin_options
def resume(name: str, state_dir: Path, as_json: bool) -> None:
    """Give a paused node work again. It goes on from the samples that it has taken."""
    _set_state(name, "ACTIVE", state_dir, as_json, "is active")


@nodes.command(epilog="Example: ctxcert nodes remove gpu-07")
@click.argument("name")
@admin_options
def remove(name: str, state_dir: Path, as_json: bool) -> None:
    """Cut off a node, admin or reader at once, and revoke its certificates. Its history is kept."""
    _set_state(name, "REMOVED", state_dir, as_json, "is removed")
