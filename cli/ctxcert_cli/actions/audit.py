"""`ctxcert audit`."""

from pathlib import Path

from ctxcert.v1.admin_service_pb2 import ListAuditRequest, ListAuditResponse
from ctxcert_cli.connect import admin_client
from ctxcert_cli.terminal.printing import print_json, print_table


def audit(node: str, limit: int, state_dir: Path, as_json: bool) -> None:
    response = admin_client.ask(state_dir, "ListAudit", ListAuditRequest(limit=limit, node=node), ListAuditResponse)
    if as_json:
        print_json(response)
        return
    rows = [
        (f"{entry.at.ToDatetime():%Y-%m-%dT%H:%M:%SZ}", entry.actor, entry.action, entry.node, entry.detail)
        for entry in response.entries
    ]
    print_table(("time", "actor", "action", "node", "detail"), rows, if_empty="There are no such entries.")
