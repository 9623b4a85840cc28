"""The report that `certify --report` writes."""

from datetime import UTC, datetime
from pathlib import Path

from ctxcert.v1.certificate_pb2 import STATUS_VALID, Certificate
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.report.formats import FORMATS
from ctxcert_aggregator.report.view import RecordView
from ctxcert_cli.connect.records import UNWATCHED
from ctxcert_cli.terminal import output


def write_report(record: Record, path: Path) -> None:
    """Write up a record that has just been issued, in the format that the file's suffix asks for."""
    view = RecordView.of(Certificate(record=record, status=STATUS_VALID), datetime.now(UTC), UNWATCHED)
    text = FORMATS[output.format_of(path)].write(view)
    output.write_report(path, text, inputs=[])
