"""`ctxcert recertify`."""

from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert.v1.admin_service_pb2 import RecertifyRequest, RecertifyResponse, Selector
from ctxcert_cli.connect import admin_client
from ctxcert_cli.terminal.durations import format_duration
from ctxcert_cli.terminal.printing import print_json, print_table, say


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
    has_selector = bool(nodes or labels or models)
    if everything == has_selector:
        raise ConfigError("pass either --all, or any of --node, --label and --model")
    request = RecertifyRequest(selector=Selector(nodes=nodes, labels=labels, models=models), dry_run=dry_run, now=now)
    response = admin_client.ask(state_dir, "Recertify", request, RecertifyResponse)
    if as_json:
        print_json(response)
    else:
        _print_queued(response, dry_run)


def _print_queued(response: RecertifyResponse, dry_run: bool) -> None:
    rows = []
    for cell in response.cells:
        last_took = format_duration(cell.estimate_s) if cell.HasField("estimate_s") else "unknown"
        rows.append((cell.node, cell.model, last_took))
    print_table(("node", "model", "last took"), rows)
    queued = "that would be queued" if dry_run else "queued"
    say(f"Cells {queued}: {len(rows)}.")
    never_measured = [cell for cell in response.cells if not cell.HasField("estimate_s")]
    if len(never_measured) == len(rows):
        return
    estimate = f"That takes about {format_duration(response.estimate_s)}, not counting waits for windows and users"
    if never_measured:
        estimate += f", nor the {len(never_measured)} never measured"
    say(f"{estimate}.")
