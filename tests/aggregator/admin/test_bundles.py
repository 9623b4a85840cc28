"""Export and verify, and stores from earlier releases."""

import asyncio
import base64
import contextlib
import json
import sqlite3
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from ctxcert.errors import ConfigError
from ctxcert.trust import signing
from ctxcert.v1 import answer_pb2
from ctxcert.v1.bundle_pb2 import Dossier
from ctxcert.v1.certificate_service_pb2 import PickRequest, Query
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.admin import bundles
from ctxcert_aggregator.store import exports, keys, published, upkeep
from ctxcert_aggregator.store.audit import Act
from ctxcert_aggregator.store.db.core import Refused, Store
from ctxcert_cli.connect import reader
from tests.support.command import ctxcert

RELEASED = Path(__file__).parents[2] / "recordings" / "stores" / "0.1.0.sql"
THEN = Act(datetime(2026, 12, 26, tzinfo=UTC))
SECRET = b"secret"


@pytest.fixture
async def store(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "ctxcert.db")) as db:
        db.executescript(RELEASED.read_text())
    async with Store(tmp_path / "ctxcert.db") as opened:
        await keys.prepare(opened, SECRET, THEN)
        yield opened


async def exported(store, sequence=1):
    return await exports.bundle(store, sequence, SECRET, THEN), signing.public_keys(await keys.listed(store))


async def test_the_records_of_a_released_store_are_signed_as_they_are_and_still_follow_from_their_samples(store):
    answers = await published.answers(store, "a", THEN.now)

    assert {each.sequence: each.state for each in answers} == {
        1: answer_pb2.STATE_PROVISIONAL,
        2: answer_pb2.STATE_REVOKED,
    }
    for each in answers:
        assert each.envelope.payload.hex().upper() in RELEASED.read_text()
        assert bundles.verify(*await exported(store, each.sequence)).record.provisional_context == 1024


async def test_on_a_shared_home_pick_offers_no_other_hosts_records(tmp_path, monkeypatch):
    with contextlib.closing(sqlite3.connect(tmp_path / "ctxcert.db")) as db:
        db.executescript(RELEASED.read_text())

    for host, models in (("a", ["m", "n"]), ("laptop", [])):
        monkeypatch.setattr("socket.gethostname", lambda name=host: name)
        picked = await asyncio.to_thread(reader.pick, tmp_path, PickRequest())
        assert sorted(each.model for each in (*picked.fitting, *picked.others)) == models


async def test_the_signing_key_does_not_open_without_the_authority(store):
    with pytest.raises(ConfigError, match="another fleet"):
        await keys.prepare(store, b"other", THEN)


async def test_a_record_that_has_ended_says_why(store):
    valid, revoked = [bundles.verify(*await exported(store, sequence)) for sequence in (1, 2)]

    assert bundles.why_ended(valid, THEN.now) is None
    assert "expired at" in bundles.why_ended(valid, THEN.now + timedelta(days=30))
    assert "revoked when it was exported: a fan had failed" in bundles.why_ended(revoked, THEN.now)


async def test_changed_or_swapped_evidence_is_refused(store):
    (bundle, trusted), (other, _) = await exported(store), await exported(store, 2)

    bundle.dossier.CopyFrom(other.dossier)
    with pytest.raises(signing.Untrusted, match="of another record"):
        bundles.verify(bundle, trusted)
    other.dossier.payload = other.dossier.payload[:-1]
    with pytest.raises(signing.Untrusted, match=r"evidence is refused.*changed after signing"):
        bundles.verify(other, trusted)


async def test_good_signatures_do_not_save_a_verdict_that_the_evidence_does_not_support(store):
    bundle, trusted = await exported(store)
    dossier = Dossier.FromString(bundle.dossier.payload)
    for sample in dossier.samples:
        sample.decode_ms_per_token = 5000
    key = await store.transact(lambda sql: keys.signer(sql, SECRET))
    bundle.dossier.CopyFrom(signing.sign(key, signing.DOSSIER_TYPE, dossier.SerializeToString()))

    with pytest.raises(signing.Untrusted, match=r"leads to another .*provisional_context"):
        bundles.verify(bundle, trusted)


async def test_a_record_whose_samples_were_pruned_cannot_be_exported(store):
    await upkeep.prune(store, timedelta(days=90), THEN.now + timedelta(days=91))

    with pytest.raises(Refused, match="keep_samples_days"):
        await exported(store, 2)


def test_on_one_machine_from_certify_to_pick_export_and_verify(certify, scripted, tmp_path):
    """The first backend dies in mid-ladder, so its record rests on runs that failed."""
    dying = scripted(models=("first",), on_turn=lambda turn: turn.number == 4 and dying.die())
    broken_off, whole = certify(dying.url).record, certify(scripted(models=("second",)).url).record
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


def test_on_one_machine_a_fault_under_one_profile_ends_the_records_of_the_others(certify, scripted, tmp_path):
    backend = scripted()
    assert certify(backend.url, "--profile", "test").status == 0
    (tmp_path / "other.toml").write_text((tmp_path / "policy.toml").read_text().replace(".test]", ".other]"))
    backend.script.cuts_to = 600

    assert certify(backend.url, "--fresh", "--policy", tmp_path / "other.toml").tier()["failed_gates"] == ["clamp"]

    [first] = reader.pick(tmp_path / "state", PickRequest(query=Query(latency_tier="test"))).others
    assert (first.state, "clamp" in first.reason) == (answer_pb2.STATE_STALE, True)


def test_neither_export_nor_certify_writes_to_a_store_that_it_should_not(certify, scripted, tmp_path):
    (state := tmp_path / "state").mkdir()
    with contextlib.closing(sqlite3.connect(state / "ctxcert.db")) as db:
        db.executescript(RELEASED.read_text())  # a fleet's, without its authority

    assert "belongs to a fleet" in certify(scripted().url).stderr
    export = ctxcert("certs", "export", 1, "--output", state / "ctxcert.db", "--state-dir", state)
    assert (export.status, "the name of a store" in export.stderr) == (2, True)


def test_an_argument_that_is_not_text_is_named(tmp_path):
    refused = ctxcert("pick", "--model", "\udcff", "--state-dir", tmp_path)

    assert (refused.status, "not valid UTF-8" in refused.stderr) == (2, True)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"record": 3}', "null"])
def test_another_file_is_no_bundle_and_no_key_file(tmp_path, text):
    (tmp_path / "f").write_text(text)

    with pytest.raises(ConfigError, match="certs export"):
        bundles.read_bundle(tmp_path / "f")
    with pytest.raises(ConfigError, match="certs keys"):
        signing.load_keys(tmp_path / "f")
