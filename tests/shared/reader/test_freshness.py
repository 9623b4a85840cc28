"""What both clients, and `pick`, make of the statement beside a record."""

import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import ctxcert
from ctxcert.trust import signing
from ctxcert.v1.certificate_service_pb2 import PickResponse
from tests.support.signed_records import KEY, answer, record, statement


def beside(envelope, sequence=1):
    """Return an answer with this statement, and an unsigned date that calls it new."""
    made = answer(record(sequence))
    made.statement.CopyFrom(envelope)
    made.stated_at.GetCurrentTime()
    return made


def test_a_young_statement_passes_and_its_signed_age_is_reported(told):
    advice = told(beside(statement(1, 7, age_s=1000)), max_age="2000s")

    assert advice.tokens == 8192
    assert 1000 <= int(advice.age.split()[-3]) < 1300


@pytest.mark.parametrize(
    ("age_s", "words"), [(2001, "s ago, which is too long"), (-600, "dated in the future"), (None, "No statement")]
)
def test_an_old_future_or_missing_statement_fails_only_a_reader_with_a_maximum_age(told, age_s, words):
    says = answer(record()) if age_s is None else beside(statement(1, age_s=age_s))

    strict = told(says, max_age="2000s")
    usual = told(says)

    assert (strict.tokens, strict.state, words in strict.reason) == (0, "outdated", True)
    assert (usual.tokens, bool(usual.age)) == (8192, age_s == 2001)


@pytest.mark.parametrize(
    ("envelope", "words"),
    [
        (statement(2), "does not list it"),
        (statement(1, node="b"), "about another node"),
        (statement(1, key=Ed25519PrivateKey.generate()), "unknown key"),
        (signing.sign(KEY, signing.RECORD_TYPE, statement(1).payload), "it holds"),
        (signing.sign(KEY, signing.STATEMENT_TYPE, b"\xff"), "cannot be read"),
    ],
    ids=["old record", "other node", "forged", "other type", "damaged"],
)
def test_a_statement_that_does_not_vouch_for_the_record_is_refused_at_any_age(told, envelope, words):
    advice = told(beside(envelope))

    assert (advice.tokens, advice.state, words in advice.reason) == (0, "untrusted", True)


def test_a_statement_by_the_next_key_is_believed_beside_a_record_by_the_last(told):
    successor = Ed25519PrivateKey.generate()
    says = beside(statement(1, key=successor))
    says.endorsements.append(signing.sign(KEY, signing.KEY_TYPE, successor.public_key().public_bytes_raw()))

    assert told(says, max_age="2000s").tokens == 8192


@pytest.mark.parametrize("max_age_s", [0, -1, float("nan")])
def test_a_maximum_age_that_nothing_could_meet_raises(max_age_s):
    with pytest.raises(ValueError, match="above 0"):
        ctxcert.Client(max_age_s=max_age_s)


def test_pick_reports_the_age_and_takes_a_maximum(server, folder, run):
    server.says = PickResponse(serving=[beside(statement(1, age_s=7200))])
    pick = ("pick", "--socket", server.socket, "--keys", folder / "keys.pem")

    choice = ctxcert.Client(socket=server.socket, max_age_s=3600).pick(1024)
    assert (choice.serving, choice.others[0].state, choice.others[0].age_s >= 7200) == ([], "outdated", True)

    status, printed = run(*pick, "--max-age", "3h")
    assert (status, "The aggregator stated 72" in printed) == (0, True)
    [serving] = json.loads(run(*pick, "--json")[1])["serving"]
    assert serving["stated_at"] < server.says.serving[0].stated_at.ToJsonString()

    status, printed = run(*pick, "--max-age", "1h", "--json")
    [refused] = json.loads(printed)["others"]
    assert (status, refused["state"], refused["certified_context"]) == (1, "STATE_OUTDATED", 0)
    assert run(*pick, "--max-age", "0s") == (2, "--max-age must be above 0")
