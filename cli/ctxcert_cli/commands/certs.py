"""`ctxcert certs`."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ctxcert.text.units import format_tokens
from ctxcert_cli.commands import signed
from ctxcert_cli.commands.admin_options import NUMBER, admin_options, selector_options

if TYPE_CHECKING:
    from ctxcert.v1.certificate_pb2 import Certificate


@click.group(commands=signed.COMMANDS, epilog="Example: ctxcert certs list")
def certs() -> None:
    """The fleet's certificates."""


def _print_certificates(certificates: "Iterable[Certificate]") -> None:
    from ctxcert.messages import label
    from ctxcert.v1.certificate_pb2 import Status
    from ctxcert_cli.connect.admin_client import print_table

    rows = [
        (
            *(each.sequence, each.node, each.model, each.latency_tier, label(Status, each.status)),
            format_tokens(each.certified_context),
            format_tokens(each.provisional_context) if each.provisional_context else "",
            f"{each.expires_at.ToDatetime():%Y-%m-%d}",
            each.status_reason or ",".join(flag.code for flag in each.flags),
        )
        for each in certificates
    ]
    headings = ("number", "node", "model", "profile", "status", "certified", "provisional", "expires", "note")
    print_table(headings, rows, "There are none; `ctxcert nodes list` shows what is due, and why it waits.")


@certs.command(name="list", epilog="Example: ctxcert certs list --label rack=a --model 'qwen*'")
@selector_options
@click.option("--all", "everything", is_flag=True, help="Also those of cells, profiles and nodes that are gone.")
@admin_options
def list_certs(
    nodes: tuple[str, ...],
    labels: dict[str, str],
    models: tuple[str, ...],
    everything: bool,
    state_dir: Path,
    as_json: bool,
) -> None:
    """List the latest certificate of each cell and profile. One that is not valid shows no figure."""
    from ctxcert.v1.admin_service_pb2 import ListCertificatesRequest, ListCertificatesResponse, Selector
    from ctxcert_cli.connect.admin_client import ask, printed_as_json

    request = ListCertificatesRequest(selector=Selector(nodes=nodes, labels=labels, models=models), all=everything)
    listed = ask(state_dir, "ListCertificates", request, ListCertificatesResponse)
    if not printed_as_json(listed, as_json):
        _print_certificates(listed.certificates)


@certs.command(epilog="Example: ctxcert certs show 42")
@click.argument("number", type=NUMBER)
@admin_options
def show(number: int, state_dir: Path, as_json: bool) -> None:
    """Show a certificate's record, and the history of its node, model and profile."""
    from ctxcert.messages import label
    from ctxcert.v1.admin_service_pb2 import GetCertificateRequest, GetCertificateResponse
    from ctxcert.v1.certificate_pb2 import Status
    from ctxcert_cli.connect.admin_client import ask, printed_as_json, say

    found = ask(state_dir, "GetCertificate", GetCertificateRequest(sequence=number), GetCertificateResponse)
    if printed_as_json(found, as_json):
        return

    from ctxcert_aggregator.report.figures import context
    from ctxcert_aggregator.report.view import RecordView
    from ctxcert_cli.terminal.record import print_record

    one = found.certificate
    finding = RecordView.of(one, datetime.now(UTC))
    standing = (
        f"Certificate {number} is {label(Status, finding.status)}{f': {one.status_reason}' * bool(one.status_reason)}"
    )
    say(f"{standing} ({one.model} on {one.node}, cell {one.cell_id}).")
    if finding.has_ended:
        gave = context(finding.claim) + ", provisionally" * bool(one.record.provisional_context)
        print_record(one.record, f"When issued, it gave {gave} ({one.latency_tier}). {finding.obstacle}")
        say(f"That no longer holds. {standing}")
    else:
        print_record(one.record)
    for flag in one.flags:
        say(f"{flag.code}: {flag.sentence}")
    click.echo("\nHistory:")
    _print_certificates(found.history)


@certs.command(epilog="Example: ctxcert certs revoke 42 --reason 'a fan had failed'")
@click.argument("number", type=NUMBER)
@click.option("--reason", required=True, help="Why. It is kept with the certificate and in the audit log.")
@admin_options
def revoke(number: int, reason: str, state_dir: Path, as_json: bool) -> None:
    """Withdraw a certificate and its evidence. The cell is measured afresh, unless its node is paused."""
    from ctxcert.v1.admin_service_pb2 import RevokeCertificateRequest
    from ctxcert.v1.certificate_pb2 import Certificate
    from ctxcert_cli.connect.admin_client import ask, printed_as_json, say

    revoked = ask(state_dir, "RevokeCertificate", RevokeCertificateRequest(sequence=number, reason=reason), Certificate)
    if not printed_as_json(revoked, as_json):
        say(f"Certificate {number} ({revoked.model} on {revoked.node}) is revoked.")
