"""Verdicts that depend on the agent's own token counts being right."""

import pytest

from tests.support.miscounting import keep_last, resize_answers, rewriting

LONG_CONVERSATION = {"tiers": [10240], "history_turns": 80}


@pytest.mark.long
def test_a_second_server_with_the_same_cell_and_another_tokenizer_passes(scripted, certify):
    first = certify(scripted(dialect="openai").url)
    second = certify(scripted(dialect="openai", letters_per_token=8).url, "--fresh")

    assert first.record["cell"]["id"] == second.record["cell"]["id"]
    assert (first.tier()["verdict"], second.tier()["verdict"]) == ("VERDICT_PASS", "VERDICT_PASS")


@pytest.mark.long
def test_a_server_that_gave_no_usage_passes_once_it_does(scripted, certify):
    backend = scripted(dialect="openai", usage="none")
    assert "counts no tokens" in certify(backend.url).said("clamp")
    backend.script.usage = "full"

    assert certify(backend.url).tier()["verdict"] == "VERDICT_PASS"


@pytest.mark.long
@pytest.mark.parametrize(
    ("rewrite", "status", "failed_gates"),
    [(resize_answers(2), 0, []), (resize_answers(-2), 0, []), (keep_last(70), 1, ["clamp"])],
    ids=["larger", "smaller", "dropped"],
)
def test_a_long_conversation_fails_only_if_input_is_dropped(certify, rewrite, status, failed_gates):
    # On a busy machine, quicker output can arrive in one piece, and such a turn does not count.
    with rewriting(rewrite, window=10240, decode_ms=4) as backend:
        result = certify(backend.url, policy=LONG_CONVERSATION)

    assert (result.status, result.tier(10240)["failed_gates"][:1]) == (status, failed_gates)
