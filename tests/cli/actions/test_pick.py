"""`ctxcert pick` on the store of `certify`."""

import json

import pytest

from tests.aggregator.admin.stores import write_released_store


@pytest.mark.parametrize(("host", "models"), [("a", ["m", "n"]), ("laptop", [])])
def test_on_a_shared_home_pick_offers_no_other_hosts_records(run, tmp_path, monkeypatch, host, models):
    write_released_store(tmp_path / "ctxcert.db")
    monkeypatch.setattr("ctxcert_cli.actions.pick.gethostname", lambda: host)

    picked = json.loads(run("pick", "--json", "--state-dir", tmp_path)[1])

    assert sorted(each["model"] for each in picked["fitting"] + picked["others"]) == models


def test_the_answers_and_the_keys_come_from_one_opening_of_the_store(run, tmp_path, store_openings):
    write_released_store(tmp_path / "ctxcert.db")

    status, text = run("pick", "--node", "a", "--state-dir", tmp_path)

    assert (status, "untrusted" in text) == (1, False)
    assert store_openings == [tmp_path / "ctxcert.db"]
