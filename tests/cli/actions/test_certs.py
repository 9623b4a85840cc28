"""`ctxcert certs`."""

import base64
import json

import pytest

from ctxcert.trust import signing
from ctxcert.v1.admin_service_pb2 import GetCertificateResponse
from ctxcert.v1.certificate_pb2 import STATUS_STALE, STATUS_VALID
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.admin import bundles
from tests.aggregator.admin.stores import write_released_store
from tests.support.command import ctxcert
from tests.support.simulated_records import finding, record


@pytest.mark.parametrize(
    ("status", "age_days", "ended"), [(STATUS_VALID, 0, ""), (STATUS_STALE, 0, "stale"), (STATUS_VALID, 31, "expired")]
)
def test_certs_show_calls_only_a_valid_record_certified(run, monkeypatch, status, age_days, ended):
    found = GetCertificateResponse(certificate=finding(record(age_days=age_days), status).certificate())
    monkeypatch.setattr("ctxcert_cli.connect.admin_client.ask", lambda *_: found)

    text = run("certs", "show", 1, "--state-dir", ".")[1]

    assert f"{'When issued, it gave' if ended else 'Certified for'} 16k tokens (profile agentic, one user). " in text
    assert ". 32k failed: answers started too late (gates first_output, turn). " in text
    assert ("Certified" in text, f"no longer holds. Certificate 1 is {ended}" in text) == (not ended, bool(ended))


@pytest.mark.long
def test_on_one_machine_from_certify_to_pick_export_and_verify(certify, scripted, tmp_path):
    """The first backend dies in mid-ladder, so its record rests on runs that failed."""
    dying = scripted(models=("first",), on_turn=lambda turn: turn.number == 4 and dying.die())
    broken_off = certify(dying.url, policy={"untimed_limit_ms": 1000}).record
    whole = certify(scripted(models=("second",)).url).record
    state, key_file = ["--state-dir", tmp_path / "state"], tmp_path / "keys.pem"
    key_file.write_text(ctxcert("certs", "keys", *state).stdout)
    assert "interruption" in broken_off

    picked = ctxcert("pick", "--context", "1k", "--json", *state)
    assert (picked.status, picked.record["serving"], "Nothing watches" in picked.stderr) == (1, [], True)
    states = {each["model"]: each["state"] for each in (*picked.record["fitting"], *picked.record["others"])}
    assert states["second"] == "STATE_PROVISIONAL"
    assert states["first"] in ("STATE_INCONCLUSIVE", "STATE_FAILED")

    certify(scripted(models=("third",)).url, "--tiers", 512)
    assert ctxcert("certs", "export", 1, "--output", tmp_path / "1.json", *state).status == 0
    assert bundles.verify(bundles.read_bundle(tmp_path / "1.json"), signing.load_keys(key_file))
    bundle = json.loads(ctxcert("certs", "export", 2, *state).stdout)
    (file := tmp_path / "2.json").write_text(json.dumps(bundle), encoding="utf-16")
    verified = ctxcert("certs", "verify", file, "--keys", key_file)
    assert (verified.status, whole["summary"] in verified.stdout) == (0, True)

    assert "second" in ctxcert("report", file, "--format", "md").stdout

    certify(scripted(models=("second",), build="b2").url)
    assert "STATUS_STALE" in ctxcert("report", 2, "--format", "json", *state).stdout.upper()

    record = Record.FromString(base64.b64decode(bundle["record"]["payload"]))
    record.certified_context = 131072
    bundle["record"]["payload"] = base64.urlsafe_b64encode(record.SerializeToString()).decode()
    file.write_text(json.dumps(bundle))
    refused = ctxcert("certs", "verify", file, "--keys", key_file)
    assert (refused.status, refused.stdout, "changed after signing" in refused.stderr) == (1, "", True)


def test_neither_export_nor_certify_writes_to_a_store_that_it_should_not(certify, scripted, tmp_path):
    state = tmp_path / "state"
    state.mkdir()
    write_released_store(state / "ctxcert.db")  # a fleet's, without its authority

    assert "belongs to a fleet" in certify(scripted().url).stderr
    export = ctxcert("certs", "export", 1, "--output", state / "ctxcert.db", "--state-dir", state)
    assert (export.status, "the name of a store" in export.stderr) == (2, True)
