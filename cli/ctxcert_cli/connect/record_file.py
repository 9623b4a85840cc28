"""Reading a record from the JSON that a command printed earlier."""

from datetime import UTC, datetime
from pathlib import Path

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.text.files import read_stdin, read_text
from ctxcert.text.nesting import TooComplex, parse_json
from ctxcert.v1.bundle_pb2 import Bundle
from ctxcert.v1.certificate_pb2 import STATUS_UNSPECIFIED, STATUS_VALID, Certificate
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.admin import bundles
from ctxcert_aggregator.judge.intake import nonsense_in
from ctxcert_aggregator.report.view import RecordView

_CAVEAT = "It was read from a file, which cannot say whether it has gone stale or been revoked since."
_FIX = "pass what `ctxcert certify --json`, `certs show --json` or `certs export` printed"
_ONE_OF_SEVERAL = "name one as local:SEQUENCE, or take it out with `jq '.[0]'`"


def read_record_file(name: str) -> RecordView:
    """Read a record, a certificate or an export from a file, or from stdin if the name is `-`.

    A record that had ended stays ended. One that was valid becomes unchecked, since it may have ended since.
    """
    title = "stdin" if name == "-" else name
    try:
        limit_bytes = limits.RECORD_FILE_BYTES
        text = read_stdin(limit_bytes) if name == "-" else read_text(Path(name), limit_bytes)
        document = parse_json(text)
        if isinstance(document, list) and document and isinstance(document[0], dict) and "concurrency" in document[0]:
            raise ConfigError(f"{title} holds a record for each number of users", _ONE_OF_SEVERAL)
        certificate = _parse(document)
    except TooComplex as error:
        raise ConfigError(f"{title} {error}", _FIX) from None
    except ValueError as error:
        raise ConfigError(f"{title} is not JSON ({error})", _FIX) from None
    except (ParseError, DecodeError) as error:
        raise ConfigError(f"{title} is not a record: {error}") from None
    _check(certificate.record, title)
    # A status whose name is unknown here was dropped in parsing, which also leaves the record unchecked.
    if certificate.status == STATUS_VALID:
        certificate.status = STATUS_UNSPECIFIED
    return RecordView.of(certificate, datetime.now(UTC), _CAVEAT)


def _parse(document: object) -> Certificate:
    """Return the certificate in any of the accepted forms. It is empty if the JSON is not an object."""
    if isinstance(document, dict) and "certificate" in document:
        document = document["certificate"]
    if not isinstance(document, dict):
        return Certificate()
    if "dossier" in document:
        return bundles.unchecked(ParseDict(document, Bundle(), ignore_unknown_fields=True))
    if "record" not in document:
        document = {"record": document}
    return ParseDict(document, Certificate(), ignore_unknown_fields=True)


def _check(record: Record, title: str) -> None:
    if not (record.tiers and record.profile.tiers and record.HasField("expires_at")):
        raise ConfigError(f"{title} holds no record", _FIX)
    if problem := nonsense_in(record):
        raise ConfigError(f"{title} has {problem.what}; it was edited, or written by a newer ctxcert")
    if record.certified_context and (record.reservations or record.provisional_context):
        raise ConfigError(f"{title} calls a provisional figure certified, so ctxcert did not write it")
