"""One of a fleet's certificates for the terminal: its status, its record and its flags."""

from datetime import UTC, datetime

from ctxcert.messages import label
from ctxcert.v1.certificate_pb2 import Certificate, Status
from ctxcert_aggregator.report.view import RecordView
from ctxcert_cli.terminal.printing import say
from ctxcert_cli.terminal.record import print_record


def print_certificate(certificate: Certificate) -> None:
    """Print a certificate. Only one that is still valid is called certified."""
    view = RecordView.of(certificate, datetime.now(UTC))
    status = f"Certificate {certificate.sequence} is {label(Status, view.status)}"
    if certificate.status_reason:
        status += f": {certificate.status_reason}"
    say(f"{status} ({certificate.model} on {certificate.node}, cell {certificate.cell_id}).")
    print_record(certificate.record, has_ended=view.has_ended)
    if view.has_ended:
        say(f"That no longer holds. {status}")
    for flag in certificate.flags:
        say(f"{flag.code}: {flag.sentence}")
