"""The operator's chain, code and key, followed through a whole `certify`."""

import pytest

from ctxcert_agent.callers.chain import Chain
from tests.agent.callers.chains import answering, write_chain
from tests.support.command import WITH_QUALITY

SECRET_CODE = "def trade_secret_algorithm(customers):\n    return {{'rate': customers * 1999}}\n\n"


SECRET_INSTRUCTION = "You are the assistant of the confidential Project Nightjar."


def stored_bytes(tmp_path):
    return b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())


@pytest.mark.long
def test_own_chain_and_code_reach_the_backend_and_nothing_else(scripted, certify, stand_in, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "secret.py").write_text(SECRET_CODE * 5)
    chain = write_chain(tmp_path / "chain.json", answering(SECRET_INSTRUCTION * 8))
    backend = scripted()

    result = certify(
        backend.url, "--contenox", stand_in, "--chain", chain, "--context-dir", tmp_path / "code", policy=WITH_QUALITY
    )

    facts, system = result.record["cell"]["facts"], backend.turns[1].messages[0]["content"]
    assert (result.tier()["verdict"], result.tier()["quality"]["total"]["hits"]) == ("VERDICT_PASS", 24)
    assert (SECRET_INSTRUCTION in system, "trade_secret" in system) == (True, True)
    assert (facts["chain_digest"]["text"], "context_digest" in facts) == (Chain(chain).digest, True)
    for secret in ("Nightjar", "trade_secret"):
        assert secret.encode() not in stored_bytes(tmp_path) + (result.stdout + result.stderr).encode()


@pytest.mark.parametrize("through_contenox", [False, True])
def test_an_api_key_reaches_the_backend_and_nothing_else(scripted, certify, stand_in, tmp_path, through_contenox):
    backend = scripted(api_key="sk-hunter2hunter2")
    (tmp_path / "key").write_text("sk-hunter2hunter2\r\n")
    route = (
        ["--contenox", stand_in, "--api-key-file", tmp_path / "key"] if through_contenox else ["--api-key-env", "KEY"]
    )

    result = certify(backend.url, *route, env={"KEY": "sk-hunter2hunter2"})

    assert result.record["provisional_context"] == 1024
    assert b"hunter2" not in stored_bytes(tmp_path) + (result.stdout + result.stderr).encode()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 3, "give its key with --api-key-env"),
        (["--api-key-env", "KEY"], 3, "bad key in Bearer [redacted]"),
        (["--api-key-env", "sk-hunter2-pasted"], 2, "there is no API key in the variable"),
    ],
)
def test_a_missing_or_wrong_key_is_explained_and_not_shown(scripted, certify, arguments, status, message):
    result = certify(scripted(api_key="right").url, *arguments, env={"KEY": "sk-hunter2-wrong"})

    assert (result.status, "hunter2" in result.stderr) == (status, False)
    assert message in result.stderr
