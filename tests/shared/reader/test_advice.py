"""What both clients conclude from an answer, whatever the server says."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ctxcert.messages import label
from ctxcert.trust import signing
from ctxcert.v1 import answer_pb2 as pb
from tests.support.released_record import released_record
from tests.support.signed_records import KEY, answer, public, record


def test_the_figures_come_from_the_signed_record_and_not_from_beside_it(told):
    boastful = answer(record())
    boastful.certified_context, boastful.warm.first_output_ms.p95 = 131072, 1

    got = told(boastful, digest="SHA256:00", node="a", profile="agentic")

    assert (got.tokens, got.state, got.latency) == (8192, "certified", "first output in 1000 ms warm, 1000 ms cold")


def test_the_scope_comes_from_the_signed_record(told):
    boastful = answer(record())
    boastful.scope.users, boastful.scope.output_tokens, boastful.reason = 8, 1, "Certified for eight users."

    got = told(boastful)

    assert "Scope: stable-context workload, one user, 256 output tokens, long-lived contenox caller" in got.reason
    assert got.room == "7936 tokens are left for the prompt"


def test_a_record_of_the_first_release_is_given_its_scope(told):
    old = released_record()
    old.expires_at.FromDatetime(datetime.now(UTC) + timedelta(days=1))
    old.cell.facts["model_digest"].text = "sha256:00"
    served = answer(old)
    expected = (
        f"Certified: 1k ({old.latency_tier}). "
        "Scope: stable-context workload, one user, 16 output tokens, long-lived contenox caller. "
        "That is the top of the ladder."
    )
    assert (served.reason, served.scope.output_tokens) == (expected, 16)
    served.ClearField("scope")  # as an aggregator of that release sends it
    served.reason = old.summary

    got = told(served)

    assert (got.tokens, got.reason, got.room) == (1024, expected, "1008 tokens are left for the prompt")


def test_warm_and_cold_are_those_of_the_certified_tier(told):
    slow_start = record()
    slow_start.tiers[1].cold.first_output_ms.p95 = 19_900

    assert told(answer(slow_start)).latency == "first output in 1000 ms warm, 19900 ms cold"


def test_a_changed_byte_is_refused(told):
    changed = answer(record())
    changed.envelope.payload = changed.envelope.payload.replace(b"agentic", b"agentiC", 1)

    got = told(changed)

    assert (got.tokens, got.state, "changed after signing" in got.reason) == (0, "untrusted", True)


def test_an_unknown_key_is_refused_even_under_a_known_id_or_with_its_own_endorsement(told):
    stranger = Ed25519PrivateKey.generate()
    forged = answer(record(), stranger)
    forged.endorsements.append(signing.sign(stranger, signing.KEY_TYPE, public(stranger).public_key))
    assert "unknown key" in told(forged).reason

    forged.envelope.signatures[0].keyid = signing.key_id(public().public_key)
    assert told(forged)[:2] == (0, "untrusted")


def test_trust_passes_along_a_chain_of_rotations(told):
    second, third = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    rotated = answer(record(), third)
    for old, new in ((KEY, second), (second, third)):
        rotated.endorsements.append(signing.sign(old, signing.KEY_TYPE, public(new).public_key))

    assert told(rotated).tokens == 8192


def test_a_signed_thing_of_another_type_or_no_envelope_is_refused(told):
    other = answer(record())
    other.envelope.CopyFrom(signing.sign(KEY, signing.DOSSIER_TYPE, other.envelope.payload))
    assert told(other)[:2] == (0, "untrusted")

    other.ClearField("envelope")
    assert told(other)[:2] == (0, "untrusted")


def test_an_expired_record_is_refused_whatever_the_server_says(told):
    assert told(answer(record(lasts=timedelta(seconds=-1))))[:2] == (0, "expired")


@pytest.mark.parametrize("asked", [{"digest": "ff"}, {"backend": "modeld"}, {"node": "b"}, {"profile": "interactive"}])
def test_a_good_record_of_something_else_is_refused(told, asked):
    got = told(answer(record()), **asked)

    assert (got.tokens, got.state, "about another" in got.reason) == (0, "untrusted", True)


def test_a_provisional_record_offered_as_certified_is_refused(told):
    provisional = record()
    provisional.certified_context, provisional.provisional_context = 0, 8192
    offered = answer(provisional)
    offered.state, offered.certified_context = pb.STATE_CERTIFIED, 8192

    assert told(offered)[:2] == (0, "untrusted")


def test_every_other_state_gives_0_and_the_reason(told):
    for state in [*set(pb.State.values()) - {pb.STATE_CERTIFIED}, 99]:
        given = answer(record())
        given.state, given.reason = state, "Because."
        assert told(given)[:3] == (0, label(pb.State, 0 if state == 99 else state), "Because.")


@pytest.mark.parametrize(("measured", "asked", "tokens"), [(1, 0, 8192), (4, 4, 8192), (4, 3, 8192), (4, 5, 0)])
def test_a_record_answers_for_as_many_users_as_it_was_signed_for_and_no_more(told, measured, asked, tokens):
    assert told(answer(record(users=measured)), users=asked).tokens == tokens


@pytest.mark.parametrize("state", [pb.STATE_CERTIFIED, pb.STATE_PROVISIONAL, pb.STATE_FAILED])
def test_a_record_for_one_user_never_answers_for_two_whatever_stands_beside_it(told, state):
    served = answer(record())
    served.state = state
    served.scope.users = served.profile_users = served.concurrency = 2

    got = told(served, users=2)

    assert (got.tokens, got.state) == (0, "untrusted")
    assert got.reason == "The record is refused: it is for one user, not 2; the server may need an upgrade."


def test_a_record_of_the_first_release_is_for_one_user(told):
    old = released_record()
    old.expires_at.FromDatetime(datetime.now(UTC) + timedelta(days=1))
    old.cell.facts["model_digest"].text = "sha256:00"

    assert [told(answer(old), users=users).state for users in (2, 1)] == ["untrusted", "certified"]


def test_the_number_of_users_reaches_the_server(told, server):
    told(answer(record()), users=3)

    assert server.heard.users == 3


@pytest.mark.parametrize(
    ("profile", "users", "state"),
    [
        ("agentic", 3, "certified"),
        ("agentic-4-users", 1, "certified"),
        ("agentic", 1, "untrusted"),
        ("agent", 3, "untrusted"),
    ],
)
def test_only_a_question_about_several_users_takes_the_named_profiles_variant(told, profile, users, state):
    assert told(answer(record(users=4)), profile=profile, users=users).state == state
