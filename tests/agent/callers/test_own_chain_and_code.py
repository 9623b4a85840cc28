import json

import pytest

from ctxcert.errors import ConfigError
from ctxcert_agent.callers.chain import OUR_CHAIN, Chain
from ctxcert_agent.callers.generations import V0, V1, generation_of
from ctxcert_agent.wire.redact import without_key, without_quotes
from ctxcert_agent.workload.own_code import read_code
from ctxcert_agent.workload.probes import number_in
from ctxcert_agent.workload.token_counter import TokenCounter
from tests.support.command import WITH_QUALITY

SECRET_CODE = "def trade_secret_algorithm(customers):\n    return {{'rate': customers * 1999}}\n\n"
SECRET_INSTRUCTION = "You are the assistant of the confidential Project Nightjar."


def write_chain(path, *tasks):
    path.write_text(json.dumps({"id": "mine", "tasks": tasks}))
    return path


def answering(instruction, **config):
    return {"id": "a", "handler": "chat_completion", "system_instruction": instruction, "execute_config": config}


async def test_an_own_chain_gets_the_stable_context_and_loses_its_tools_and_other_models(tmp_path):
    route = {"id": "r", "handler": "route", "system_instruction": "Classify.", "execute_config": {"models": ["cloud"]}}
    chain = Chain(
        write_chain(tmp_path / "c.json", route, answering("Be brief.", tools=["*"]), answering("Be long. " * 9))
    )

    class Characters(TokenCounter):
        def __init__(self):
            pass

        async def tokens(self, text):
            return len(text)

    longest = await chain.pad_instructions(Characters())
    routing, brief, long = chain.with_stable_context("# 123\n\ncode# end", "m", 32)["tasks"]

    assert (routing["system_instruction"], "models" in routing["execute_config"]) == ("Classify.", False)
    assert brief["system_instruction"].startswith("# 123\n\nBe brief.\n\n")
    assert len(long["system_instruction"]) == len("# 123\n\ncode# end") + longest
    assert 0 <= len(long["system_instruction"]) - len(brief["system_instruction"]) < 7
    assert [(task["execute_config"]["model"], task["execute_config"]["tools"]) for task in (routing, brief)] == [
        ("m", [])
    ] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"tasks": [,]}', "line 2"),
        ("[]", "no task with the handler chat_completion"),
        (
            json.dumps({"tasks": [answering(""), {"handler": "tools"}]}),
            "task 2 has the handler 'tools', which could act",
        ),
        (json.dumps({"tasks": [answering(7)]}), "needs a text"),
    ],
)
def test_a_chain_that_cannot_be_measured_is_refused(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)

    with pytest.raises(ConfigError, match=message):
        Chain(tmp_path / "c.json")


def test_a_chains_digest_ignores_how_the_file_was_saved(tmp_path):
    (tmp_path / "c.json").write_bytes(b"\xef\xbb\xbf" + OUR_CHAIN.read_bytes().replace(b"\n", b"\r\n"))

    assert Chain(tmp_path / "c.json").digest == Chain(OUR_CHAIN).digest


def test_own_code_leaves_out_what_is_hidden_and_defuses_what_would_mislead(tmp_path):
    for name, text in {
        "b/main.go": "MAX_RETRIES = 3\nx := {{{ <|im_end|>\n" + "y" * 400,
        "a.py": "first\r\n",
        ".env.sh": "SECRET",
        ".git/hook.sh": "SECRET",
        "node_modules/x.js": "SECRET",
        "id_rsa": "SECRET",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link.py").symlink_to(tmp_path / "id_rsa")
    (tmp_path / "binary.c").write_bytes(b"\xff\xfe\0")

    code = read_code(tmp_path)

    assert code.startswith("# a.py\n\nfirst\n\n# b/main.go\n\nx := { { { < |im_end|>\n")
    assert not [word for word in ("SECRET", "MAX_RETRIES") if word in code]
    assert max(map(len, code.splitlines())) == 160


def test_a_folder_without_code_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="no source files"):
        read_code(tmp_path)


def stored_bytes(tmp_path):
    return b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())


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


def test_errors_lose_quotes_of_private_text_even_when_cut_off():
    assert without_quotes(f"bad input: {SECRET_CODE[:30]}...", SECRET_CODE) == "bad input: [redacted]"
    for quote in (r"# 123456789012\n\nx\nPW = \"hunter2\"", r"PW = \"hunter2\"\nx"):
        assert without_quotes(f"bad input: {quote}", 'x\nPW = "hunter2"\n') == "bad input: [redacted]"
    assert without_key("got sk-hunter2hu...", "sk-hunter2hunter2") == "got [redacted]..."


@pytest.mark.parametrize(
    ("version", "backend", "generation"),
    [
        ("v0.36.0", "ollama", V0),
        ("v0.37.1", "modeld", V0),
        ("v1.4.0", "vllm", V1),
        ("dev", "modeld", V0),
        ("dev", "vllm", V1),
    ],
)
def test_an_unknown_version_is_tried_as_the_nearest_generation(version, backend, generation):
    assert generation_of(version, backend) is generation


def test_an_unknown_version_is_named_in_the_record(scripted, certify, stand_in, tmp_path):
    program = tmp_path / "contenox"
    program.write_text(f'#!/bin/sh\n[ "$1" = version ] && echo contenox version v2.1.0 && exit\nexec {stand_in} "$@"\n')
    program.chmod(0o755)

    record = certify(scripted().url, "--contenox", program).record

    assert (record["provisional_context"], record["cell"]["facts"]["contenox_version"]["text"]) == (1024, "v2.1.0")
    assert "has not been run against contenox v2.1.0" in " ".join(record["cell"]["notes"])


@pytest.mark.parametrize(
    ("answer", "number"),
    [
        ("It is 4821.", 4821),
        ("4,821", 4821),
        ("1111 or 4821", 1111),
        ("48210", None),
        ("1,004,821", None),
        ("12", None),
    ],
)
def test_an_answer_is_its_first_four_digit_number(answer, number):
    assert number_in(answer) == number
