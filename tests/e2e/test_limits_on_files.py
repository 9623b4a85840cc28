"""Files past a limit are refused at once, and files just within it work."""

import json
import os
import threading
import tomllib
from pathlib import Path

import pytest

from ctxcert import limits
from ctxcert.errors import ConfigError
from ctxcert.messages import to_json
from ctxcert.text.files import read_text
from ctxcert.text.toml import parse_toml
from ctxcert.trust.signing import load_keys
from ctxcert_agent.backends.modeld.lease import locate
from ctxcert_agent.cache import weights_digest
from ctxcert_agent.callers.chain import Chain
from ctxcert_agent.callers.generations import V1
from ctxcert_agent.callers.own_agent import OwnAgent
from ctxcert_agent.failure import Failure
from ctxcert_agent.hardware import catalogue
from ctxcert_agent.model.files import read_model
from ctxcert_agent.workload.own_code import read_code
from ctxcert_aggregator.admin.bundles import read_bundle
from ctxcert_aggregator.policy.file import load_policy
from ctxcert_cli.connect.record_file import read_record_file
from ctxcert_cli.settings.files import changes_in
from ctxcert_cli.settings.limits import limits_of
from tests.agent.callers.chains import answering, write_chain
from tests.support import signed_records
from tests.support.capped import capped
from tests.support.released_record import released_record

DECLARATION = "---\nname: mine\n---\n"


def sparse(path, size_bytes=4 * 2**30):
    path.touch()
    os.truncate(path, size_bytes)


def endless(path):
    path.symlink_to("/dev/zero")


def deep(path, levels=2000):
    start = "a = " if path.suffix == ".toml" else ""
    path.write_text(start + "[" * levels + "]" * levels)


def contenox_files(path):
    changes_in(path.parent, limits_of(signed_records.record(contenox_version="v1.0.0"), V1))


PARSERS = {
    "policy.toml": load_policy,
    "catalogue.toml": catalogue.load,
    "chain.json": Chain,
    "record.json": lambda path: read_record_file(str(path)),
    "export.json": read_bundle,
    "config.json": read_model,
    "agents.toml": contenox_files,
    "chain-agent-a.json": contenox_files,
}
READERS = PARSERS | {"mine.md": OwnAgent, "keys.pem": load_keys}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(("make", "words"), [(sparse, r"larger than \d+ MiB"), (os.mkfifo, "a pipe|not a regular")])
def test_a_huge_file_and_a_pipe_without_a_writer_are_refused(tmp_path, monkeypatch, name, make, words):
    monkeypatch.setattr(limits, "PIPE_WRITER_S", 0)
    make(tmp_path / name)

    with pytest.raises(ConfigError, match=f"{name} is ({words})"):
        READERS[name](tmp_path / name)


@pytest.mark.parametrize("name", PARSERS)
@pytest.mark.parametrize("levels", [limits.NESTING_LEVELS + 1, 2000])
def test_a_deep_file_is_refused(tmp_path, name, levels):
    deep(tmp_path / name, levels)

    with pytest.raises(ConfigError, match=f"{name} is nested more than 100 levels deep"):
        PARSERS[name](tmp_path / name)


def test_a_huge_lease_is_a_failure_of_the_backend(tmp_path):
    sparse(tmp_path / "lease")

    with pytest.raises(Failure, match="lease is larger than 1 MiB"):
        locate((tmp_path / "lease").as_uri(), None)


def test_weights_that_never_end_are_not_hashed(tmp_path):
    endless(tmp_path / "pytorch_model.bin")

    with pytest.raises(OSError, match="not a regular file"):
        weights_digest([tmp_path / "pytorch_model.bin"], tmp_path)


def test_a_pipe_is_read_for_as_long_as_it_has_a_writer(monkeypatch):
    monkeypatch.setattr(limits, "PIPE_WRITER_S", 0)
    reading, writing = os.pipe()
    threading.Timer(0.05, lambda: (os.write(writing, b"late"), os.close(writing))).start()

    assert read_text(Path(f"/dev/fd/{reading}")) == "late"
    os.close(reading)


def test_a_policy_of_exactly_the_limit_is_read_and_one_byte_more_is_not(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text("[profiles.mine]\nusers = 3\n#".ljust(limits.SETTINGS_FILE_BYTES, "x"))
    assert load_policy(path)["mine"].workload.users == 3

    path.write_text(path.read_text() + "x")
    with pytest.raises(ConfigError, match="larger than 1 MiB"):
        load_policy(path)


def test_documents_as_deep_as_the_limit_are_read(tmp_path):
    levels = limits.NESTING_LEVELS - 4  # the chain, its tasks, the task and its config lie above
    chain = write_chain(tmp_path / "chain.json", answering("Hello", more=json.loads("[" * levels + "]" * levels)))
    toml = ".".join("a" * limits.NESTING_LEVELS) + " = 1"

    assert Chain(chain).instructions == "Hello"
    assert parse_toml(toml) == tomllib.loads(toml)


def test_the_number_of_profiles_is_limited(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text("".join(f"[profiles.p{number}]\n" for number in range(limits.PROFILES + 1)))

    with pytest.raises(ConfigError, match="profiles has more than 1,000 entries"):
        load_policy(path)


@pytest.mark.parametrize(("name", "start"), [("policy.toml", "a = "), ("chain.json", "")])
def test_a_number_with_thousands_of_digits_is_an_error_of_the_file(tmp_path, name, start):
    (tmp_path / name).write_text(start + "1" * 5000)

    with pytest.raises(ConfigError, match=f"{name} is not valid"):
        PARSERS[name](tmp_path / name)


def test_many_problems_get_their_lines_from_one_reading_of_the_file(tmp_path, monkeypatch):
    text = '[[devices]]\nname = "a"\nwrong = 1\n' * 150
    (tmp_path / "c.toml").write_text(text)
    catalogue.load()
    parsed = []
    loads = tomllib.loads
    monkeypatch.setattr(tomllib, "loads", lambda part: parsed.append(part) or loads(part))

    with pytest.raises(ConfigError) as refusal:
        catalogue.load(tmp_path / "c.toml")

    *problems, rest = str(refusal.value).split("\n")
    assert [problem.split(": ")[0].split()[-1] for problem in problems] == [str(line) for line in range(3, 301, 3)]
    assert rest == "and 50 more"
    assert sum(map(len, parsed)) <= 2 * len(text)


def test_deep_folders_end_an_agent_and_are_left_out_of_the_code(tmp_path):
    folder = tmp_path
    for level in range(1, limits.NESTING_LEVELS + 3):
        (folder / "agent.md").write_text(f"{DECLARATION}level {level}.")
        folder /= "a"
        folder.mkdir()

    with pytest.raises(ConfigError, match="nested more than 100 levels"):
        OwnAgent(tmp_path)
    assert "level 101." in read_code(tmp_path)
    assert "level 102." not in read_code(tmp_path)


def test_an_agents_files_count_together(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CHAIN_FILE_BYTES", 2**20)
    for name in ("agent.md", "recovery.md"):
        (tmp_path / name).write_text(DECLARATION.ljust(2**19 + 1))

    with pytest.raises(ConfigError, match="larger than 1 MiB together"):
        OwnAgent(tmp_path)


def long_key(path):
    path.write_text("a." * 400_000 + "a = 1")


def empty_lists(path):
    path.write_text("[" + "[]," * 20_000_000 + "[]]")


def wrong_keys(path):
    path.write_text('[[devices]]\nname = "a"\nwrong = 1\n' * 30_000)


def unended_keys(path):
    path.write_text("-----BEGIN PUBLIC KEY-----" * 40_000)


CERTIFY = "certify --url {url} --state-dir {state} "
EXPORT = Path(__file__).parents[1] / "recordings/releases/0.2.0/sqlite/export.json"


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "make", "words"),
    [
        (CERTIFY + "--policy {file}", sparse, "larger than 1 MiB"),
        (CERTIFY + "--policy {file}", os.mkfifo, "is a pipe"),
        (CERTIFY + "--policy {file}", long_key, "nested more than"),
        (CERTIFY + "--policy {file}", deep, "nested more than"),
        (CERTIFY + "--contenox {contenox} --chain {file}", sparse, "larger than 16 MiB"),
        (CERTIFY + "--raw --api-key-file {file}", endless, "larger than 1 MiB"),
        ("hardware --catalogue {file}", wrong_keys, "and 29,900 more"),
        ("agent run --state-dir {state} --config {file}", sparse, "larger than 1 MiB"),
        ("aggregator run --state-dir {state} --config {file}", endless, "larger than 1 MiB"),
        ("report {file} -o {state}.html", empty_lists, "more than 2,000,000 opening brackets"),
        ("compare {file} {file}", endless, "larger than 128 MiB"),
        ("report - -o {state}.html", Path.touch, "stdin is larger than 128 MiB"),
        ("login - --state-dir {state}", Path.touch, "stdin is larger than 1 MiB"),
        ("certs verify {export} --keys {file}", unended_keys, "holds no public key"),
    ],
)
def test_commands_refuse_under_a_cap(tmp_path, scripted, stand_in, command, make, words):
    file = tmp_path / "input.toml"
    make(file)
    places = {"file": file, "state": tmp_path / "state", "url": scripted().url, "contenox": stand_in, "export": EXPORT}

    with Path("/dev/zero").open() as zeros:
        result = capped(*(word.format(**places) for word in command.split()), stdin=zeros)

    assert (result.status, words in result.stderr) == (2, True), result.stderr


@pytest.mark.long
def test_a_record_of_exactly_the_limit_is_reported_under_a_cap(tmp_path):
    (tmp_path / "record.json").write_text(to_json(released_record()).ljust(limits.RECORD_FILE_BYTES))

    result = capped("report", tmp_path / "record.json", "-o", tmp_path / "report.md")
    (tmp_path / "record.json").unlink()

    assert result.status == 0, result.stderr
    assert "Certified" in (tmp_path / "report.md").read_text()
