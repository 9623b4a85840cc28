"""RecordView the record that a user names: in `certify`'s state directory, in a fleet, or in a file."""

import json
import os
import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError

from ctxcert.errors import ConfigError
from ctxcert.system.state import ADMIN_SOCKET
from ctxcert.text.files import read_text
from ctxcert.v1.admin_service_pb2 import GetCertificateRequest, GetCertificateResponse
from ctxcert.v1.bundle_pb2 import Bundle
from ctxcert.v1.certificate_pb2 import STATUS_UNSPECIFIED, STATUS_VALID, Certificate
from ctxcert_aggregator.admin import bundles
from ctxcert_aggregator.admin.state_dir import is_initialised
from ctxcert_aggregator.judge.intake import nonsense_in
from ctxcert_aggregator.report.view import RecordView
from ctxcert_aggregator.store import listings, overview
from ctxcert_aggregator.store.db.schema import STORE_FILE
from ctxcert_cli.commands.admin_options import nearest_way_in
from ctxcert_cli.commands.options import default_state_dir
from ctxcert_cli.connect.reader import in_own_store

UNWATCHED = "Nothing watches this machine between runs of certify, so a later change to it does not show here."
_FROM_FILE = "It was read from a file, which cannot say whether it has gone stale or been revoked since."
_NUMBER = re.compile(r"(?:(local|fleet):)?([0-9]{1,10})")


def find(source: str, state_dir: Path | None) -> RecordView:
    local, fleet = _places(state_dir)
    if source in ("latest", "previous"):
        return _from_store(local, _by_age(source, stored(state_dir), local))
    if not (match := _NUMBER.fullmatch(source)):
        return from_file(source)
    kind, number = match[1], int(match[2])
    if not kind and state_dir:
        kind = "fleet" if _is_fleet(state_dir) else "local"
    elif not kind and _is_fleet(fleet):
        if os.path.lexists(local / STORE_FILE):
            raise ConfigError(f"this host has both its own records and a fleet's; say local:{number} or fleet:{number}")
        kind = "fleet"
    if kind == "fleet":
        return _from_fleet(fleet, number)
    if number not in (each.sequence for each in stored(local)):
        raise ConfigError(f"there is no record {number} in {local}; `ctxcert report --list` shows their numbers")
    return _from_store(local, number)


def _is_fleet(folder: Path) -> bool:
    ways_in = any(os.path.lexists(folder / name) for name in (ADMIN_SOCKET, "identity.pem"))
    return ways_in or is_initialised(folder) or (os.path.lexists(folder) and not os.access(folder, os.X_OK))


def _places(state_dir: Path | None) -> tuple[Path, Path]:
    """`certify`'s state directory and the way into the fleet. --state-dir stands for whichever it is.

    One that is neither stands for both, so that a typing error cannot give another fleet's certificate.
    """
    if state_dir and _is_fleet(state_dir):
        return default_state_dir(), state_dir
    if state_dir and not os.path.lexists(state_dir / STORE_FILE):
        return state_dir, state_dir
    return state_dir or default_state_dir(), nearest_way_in()


def stored(state_dir: Path | None) -> list[overview.Issued]:
    """The records that `certify` has issued, oldest first. There is at least one."""
    folder, now = state_dir or default_state_dir(), datetime.now(UTC)
    if _is_fleet(folder):
        raise ConfigError(f"{folder} leads to a fleet; name a certificate by its number in `ctxcert certs list`")
    if found := os.path.lexists(folder / STORE_FILE) and in_own_store(
        folder, lambda store: overview.all_issued(store, now)
    ):
        return found
    raise ConfigError(
        f"{folder} holds no record; run `ctxcert certify`, pass --state-dir, or name a file or fleet:NUMBER"
    )


def _by_age(word: str, issued: Sequence[overview.Issued], folder: Path) -> int:
    last = issued[-1]
    same = [each for each in issued if (each.model, each.profile_name) == (last.model, last.profile_name)]
    if word == "previous" and len(same) < 2:
        raise ConfigError(f"{folder} holds only one record of {last.model} under the profile {last.profile_name}")
    return same[-2 if word == "previous" else -1].sequence


def _from_store(folder: Path, number: int) -> RecordView:
    found = in_own_store(folder, lambda store: listings.certificate(store, number, datetime.now(UTC)))
    return RecordView.of(found.certificate, datetime.now(UTC), UNWATCHED)


def _from_fleet(way_in: Path, number: int) -> RecordView:
    from ctxcert_cli.connect.admin_client import ask

    if number >= 2**32:
        raise ConfigError(f"there is no certificate {number}; `ctxcert certs list` shows their numbers")
    found = ask(way_in, "GetCertificate", GetCertificateRequest(sequence=number), GetCertificateResponse)
    return RecordView.of(found.certificate, datetime.now(UTC))


def from_file(name: str) -> RecordView:
    """A record, certificate or export. A status that had ended stays so; one that was valid proves nothing now."""
    title = "stdin" if name == "-" else name
    wanted = "pass what `ctxcert certify --json`, `certs show --json` or `certs export` printed"
    certificate = Certificate()
    try:
        fields = json.loads(sys.stdin.buffer.read() if name == "-" else read_text(Path(name)))
        fields = fields.get("certificate", fields) if isinstance(fields, dict) else None
        if isinstance(fields, dict) and "dossier" in fields:
            certificate = bundles.unchecked(ParseDict(fields, Bundle(), ignore_unknown_fields=True))
        elif isinstance(fields, dict):
            ParseDict(fields if "record" in fields else {"record": fields}, certificate, ignore_unknown_fields=True)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{title} is not JSON ({error}); {wanted}") from None
    except (ParseError, DecodeError) as error:
        raise ConfigError(f"{title} is not a record: {error}") from None
    record = certificate.record
    if not (record.tiers and record.profile.tiers and record.HasField("expires_at")):
        raise ConfigError(f"{title} holds no record; {wanted}")
    if problem := nonsense_in(record):
        raise ConfigError(f"{title} has {problem.what}; it was edited, or written by a newer ctxcert")
    if record.certified_context and (record.reservations or record.provisional_context):
        raise ConfigError(f"{title} calls a provisional figure certified, so ctxcert did not write it")
    # A status with a name unknown here is dropped in parsing, and leaves the record unchecked.
    status = STATUS_UNSPECIFIED if certificate.status == STATUS_VALID else certificate.status
    return RecordView(record, datetime.now(UTC), status, certificate.status_reason, certificate.flags, _FROM_FILE)
