"""Reading a record from a file."""

import json
import re
from pathlib import Path

import pytest

from ctxcert.messages import to_json
from ctxcert.v1.admin_service_pb2 import GetCertificateResponse
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_VALID
from tests.cli.records import saved
from tests.support.simulated_records import finding, record


def test_a_file_cannot_vouch_that_its_record_still_holds(run):
    def standing(source, stdin=None):
        return json.loads(run("report", source, "--format", "json", stdin=stdin)[1])["standing"]

    def shown(status):
        return saved("shown.json", GetCertificateResponse(certificate=finding(status=status).certificate()))

    Path("windows.json").write_text(to_json(record()), "utf-16")
    run("report", shown(STATUS_REVOKED), "-o", "export.json")

    assert [standing("windows.json"), standing("-", to_json(record())), standing(shown(STATUS_VALID))] == [
        "unchecked"
    ] * 3
    assert [standing("export.json"), standing(saved("old.json", record(age_days=40)))] == ["revoked", "expired"]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: "", "is not JSON"),
        (lambda text: text[:900], "is not JSON"),
        (lambda text: "[" * 100_000, "is nested more than 100 levels deep"),
        (lambda text: "[1]", "holds no record"),
        (lambda text: '{"certificates": []}', "holds no record"),
        (lambda text: '{"tiers": 1}', "is not a record"),
        (lambda text: re.sub(r'"p95": [\d.]+', '"p95": "NaN"', text), "non-finite p95"),
        (
            lambda text: text.replace('"reservations": []', '"reservations": [{}]'),
            "calls a provisional figure certified",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_fault(run, edit, words):
    Path("bad.json").write_text(edit(to_json(record())))

    status, message = run("report", "bad.json", "-o", "r.html")

    assert (status, message.startswith("bad.json "), Path("r.html").exists()) == (2, True, False)
    assert words in message
