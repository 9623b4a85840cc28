"""`ctxcert certs list`, `show`, `revoke` and `rotate-key`, which are each one call to the aggregator."""

from collections.abc import Iterable
from pathlib import Path

from ctxcert.messages import label
from ctxcert.text.units import format_tokens
from ctxcert.v1 import admin_service_pb2 as pb
from ctxcert.v1.certificate_pb2 import Certificate, Status
from ctxcert.v1.envelope_pb2 import SigningKey
from ctxcert_cli.connect import admin_client
from ctxcert_cli.terminal.printing import print_json, print_table, say

_HEADINGS = ("number", "node", "model", "profile", "status", "certified", "provisional", "expires", "note")


def list_certs(
    nodes: tuple[str, ...],
    labels: dict[str, str],
    models: tuple[str, ...],
    everything: bool,
    state_dir: Path,
    as_json: bool,
) -> None:
    selector = pb.Selector(nodes=nodes, labels=labels, models=models)
    request = pb.ListCertificatesRequest(selector=selector, all=everything)
    response = admin_client.ask(state_dir, "ListCertificates", request, pb.ListCertificatesResponse)
    if as_json:
        print_json(response)
    else:
        _print_list(response.certificates)


def show(number: int, state_dir: Path, as_json: bool) -> None:
    request = pb.GetCertificateRequest(sequence=number)
    response = admin_client.ask(state_dir, "GetCertificate", request, pb.GetCertificateResponse)
    if as_json:
        print_json(response)
        return

    from ctxcert_cli.terminal.certificate import print_certificate  # it loads rich, which nothing else here needs

    print_certificate(response.certificate)
    say("")
    say("History:")
    _print_list(response.history)


def revoke(number: int, reason: str, state_dir: Path, as_json: bool) -> None:
    request = pb.RevokeCertificateRequest(sequence=number, reason=reason)
    certificate = admin_client.ask(state_dir, "RevokeCertificate", request, Certificate)
    if as_json:
        print_json(certificate)
    else:
        say(f"Certificate {number} ({certificate.model} on {certificate.node}) is revoked.")


def rotate_key(compromised: bool, state_dir: Path, as_json: bool) -> None:
    key = admin_client.ask(state_dir, "RotateKey", pb.RotateKeyRequest(compromised=compromised), SigningKey)
    if as_json:
        print_json(key)
        return
    if compromised:
        advice = "Replace every reader's own key file now, with `ctxcert certs keys`."
    else:
        advice = "Readers need no change."
    say(f"Records are now signed with the key {key.id}. {advice}")


def _print_list(certificates: Iterable[Certificate]) -> None:
    rows = [_row(certificate) for certificate in certificates]
    print_table(_HEADINGS, rows, if_empty="There are none; `ctxcert nodes list` shows what is due, and why it waits.")


def _row(certificate: Certificate) -> tuple[object, ...]:
    return (
        certificate.sequence,
        certificate.node,
        certificate.model,
        certificate.latency_tier,
        label(Status, certificate.status),
        format_tokens(certificate.certified_context),
        format_tokens(certificate.provisional_context) if certificate.provisional_context else "",
        f"{certificate.expires_at.ToDatetime():%Y-%m-%d}",
        certificate.status_reason or ",".join(flag.code for flag in certificate.flags),
    )
