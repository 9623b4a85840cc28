"""A second `certify` uses the first one's samples only if fresh turns agree with them."""

import pytest


def stored_samples(record):
    return [source for source in record["borrowed"] if source["what"] == "stored_samples"]


@pytest.mark.long
def test_a_server_that_came_back_with_its_cache_off_fails(scripted, certify):
    backend = scripted(window=8192)
    first = certify(backend.url, "--tiers", "8k", "--require", "8k")
    backend.script.cache = "off"

    second = certify(backend.url, "--tiers", "8k", "--require", "8k")

    assert (first.status, second.status) == (0, 1)
    assert second.tier(8192)["failed_gates"] == ["warm_state"]
    assert "The stored samples are not used, since fresh turns at 8k failed the gate warm_state." in second.stderr
    assert not set(first.record["provenance"]["sample_ids"]) & set(second.record["provenance"]["sample_ids"])


@pytest.mark.long
def test_a_stored_failure_ends_once_the_cache_is_back_on(scripted, certify):
    backend = scripted(cache="off")
    assert certify(backend.url).status == 1
    still_off = certify(backend.url)
    backend.script.cache = "last"

    back_on = certify(backend.url)

    assert (still_off.status, len(stored_samples(still_off.record))) == (1, 1)
    assert (back_on.status, stored_samples(back_on.record)) == (0, [])


@pytest.mark.long
def test_the_record_says_that_it_used_stored_samples(scripted, certify):
    backend = scripted()
    assert not certify(backend.url).record["borrowed"]

    assert "fresh turns agreed with them" in " ".join(certify(backend.url, json=False).stdout.split())


@pytest.mark.long
def test_a_server_that_takes_no_turn_gets_no_pass_from_stored_samples(scripted, certify):
    backend = scripted()
    assert certify(backend.url).status == 0
    backend.script.busy = True

    again = certify(backend.url)

    assert again.status == 3
