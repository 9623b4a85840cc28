"""`ctxcert pick` on the store of `certify`."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from ctxcert.v1.certificate_service_pb2 import PickResponse
from ctxcert.v1.record_pb2 import THINKING_OFF, THINKING_ON
from tests.aggregator.admin.stores import write_released_store
from tests.support import signed_records


@pytest.mark.parametrize(("host", "models"), [("a", ["m", "n"]), ("laptop", [])])
def test_on_a_shared_home_pick_offers_no_other_hosts_records(run, tmp_path, monkeypatch, host, models):
    write_released_store(tmp_path / "ctxcert.db")
    monkeypatch.setattr("ctxcert_cli.connect.choice.gethostname", lambda: host)

    picked = json.loads(run("pick", "--json", "--state-dir", tmp_path)[1])

    assert sorted(each["model"] for each in picked["fitting"] + picked["others"]) == models


def test_the_answers_and_the_keys_come_from_one_opening_of_the_store(run, tmp_path, store_openings):
    write_released_store(tmp_path / "ctxcert.db")

    status, text = run("pick", "--node", "a", "--state-dir", tmp_path)

    assert (status, "untrusted" in text) == (1, False)
    assert store_openings == [tmp_path / "ctxcert.db"]


@pytest.mark.parametrize("second", [THINKING_OFF, THINKING_ON])
def test_the_list_states_each_models_scope_and_what_fits_as_a_lower_bound(run, tmp_path, monkeypatch, second):
    write_released_store(tmp_path / "ctxcert.db")
    one, other = (signed_records.record(model_name=name) for name in ("one", "other"))
    one.scope.thinking = THINKING_OFF
    other.scope.thinking = second
    small = signed_records.record(tiers=1, model_name="small")
    response = PickResponse(serving=map(signed_records.answer, (one, other)), others=[signed_records.answer(small)])
    reader = SimpleNamespace(pick=lambda request: response, signing_keys=lambda: [signed_records.public()])
    monkeypatch.setattr("ctxcert_cli.connect.choice.open_reader", lambda source: contextlib.nullcontext(reader))

    text = run("pick", "--context", "8k", "--node", "a", "--state-dir", tmp_path)[1]

    scope = "Scope: stable-context workload, one user, 256 output tokens, long-lived contenox caller, thinking"
    expected = [f"{scope} off."]
    if second == THINKING_ON:
        expected = [f"one on llama-server. {scope} off.", f"other on llama-server. {scope} on."]
    assert [line for line in text.splitlines() if scope in line] == expected
    assert "at least 4k" in text


def test_the_records_of_certify_have_no_age_to_limit(run, tmp_path):
    write_released_store(tmp_path / "ctxcert.db")

    status, text = run("pick", "--max-age", "5m", "--state-dir", tmp_path)

    assert (status, "nothing watches" in text) == (2, True)
