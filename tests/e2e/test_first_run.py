"""A first run of `certify` says what it found, and the commands that it gives work when pasted into a shell."""

import json
import shlex
import subprocess

import pytest

from tests.support.command import CTXCERT, ctxcert, environment, write_policy
from tests.support.network import free_port

AWKWARD_MODEL = "it's a $model; `x`"


@pytest.fixture
def options(tmp_path):
    return ["--policy", str(write_policy(tmp_path)), "--state-dir", str(tmp_path / "my state"), "--dry-run", "--json"]


@pytest.fixture
def first_run(tmp_path, options):
    """Return a function that runs `certify` with only these folders on PATH, and these servers to be found."""

    def run(*arguments, path=(), servers=()):
        env = {
            "PATH": ":".join(map(str, [tmp_path / "empty", *path])),
            "HOME": str(tmp_path),
            "CTXCERT_SEARCH": " ".join(servers),
        }
        return ctxcert("certify", *options, *arguments, env=env)

    return run


def commands(result):
    return [line.strip() for line in result.stderr.splitlines() if line.strip().startswith(CTXCERT)]


def added(result, options):
    """Return the words of each command after the options that every run has. Those have to be kept as they were."""
    start = [CTXCERT, "certify", *options]
    return [words[len(start) :] for words in map(shlex.split, commands(result)) if words[: len(start)] == start]


def paste(command):
    """Run a command in a shell, and return the facts of the cell that it plans for."""
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    return {name: fact.get("text") for name, fact in json.loads(done.stdout)["cell"]["facts"].items()}


def program(folder, name="contenox", says="contenox version v1.0.0"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\necho {says}\n")
    (folder / name).chmod(0o755)
    return folder / name


def test_with_nothing_installed_one_run_names_all_that_is_missing(first_run, options, tmp_path):
    closed = f"http://127.0.0.1:{free_port()}"
    ollama = program(tmp_path / "bin", "ollama")
    mine = ["--fact", "driver_version=1 a", "--fact", "kv_precision=f16", "--tiers", "1k"]

    result = first_run(*mine, path=[ollama.parent], servers=[closed])

    assert (result.status, result.stdout) == (3, "")
    for words in ("contenox is not on PATH", "https://contenox.com/install.sh | sh\n", closed, " ollama serve\n"):
        assert words in result.stderr
    assert "llama-server --model" not in result.stderr
    assert added(result, options) == [[*mine, "--raw"], [*mine, "--url", "http://HOST:PORT"]]
    assert shlex.split(commands(result)[-1])[2:] == ["--state-dir", str(tmp_path / "my state"), "--json", "--demo"]


def test_raw_is_not_offered_where_it_would_be_refused(first_run, scripted):
    server = scripted().url

    result = first_run("--require-certified", servers=[server])

    assert (result.status, commands(result)) == (3, [])
    assert f"Found llama-server at {server}." in result.stderr


def test_a_contenox_that_the_installer_left_outside_path_is_offered(first_run, options, scripted, tmp_path):
    installed = program(tmp_path / ".local/bin")

    result = first_run(servers=[scripted().url])

    assert added(result, options) == [["--contenox", str(installed)], ["--raw"]]
    assert "install.sh" not in result.stderr


def test_of_several_contenox_the_first_is_used_and_the_others_are_offered(first_run, options, scripted, tmp_path):
    first = program(tmp_path / "a")
    older = program(tmp_path / "b", says="contenox version v0.36.0")
    namesake = program(tmp_path / "c", says="hello")
    (tmp_path / "link").symlink_to(first.parent)

    result = first_run(path=[first.parent, tmp_path / "link", older.parent, namesake.parent], servers=[scripted().url])

    assert result.record["cell"]["facts"]["contenox_version"]["text"] == "v1.0.0"
    assert f"Using contenox v1.0.0 at {first}, the first on PATH." in result.stderr
    assert added(result, options) == [["--contenox", str(older)]]


def test_a_contenox_that_cannot_use_the_server_points_to_one_that_can(first_run, options, scripted, tmp_path):
    newer = program(tmp_path / "a")
    older = program(tmp_path / "b", says="contenox version v0.36.0")

    result = first_run(path=[newer.parent, older.parent], servers=[scripted(dialect="modeld").url])

    assert result.status == 3
    assert "contenox v1.0.0 cannot use modeld" in result.stderr
    assert added(result, options) == [["--contenox", str(older)], ["--raw"]]


def test_an_address_that_does_not_answer_is_named_and_not_replaced(first_run, options, scripted):
    server = scripted()

    result = first_run("--raw", f"--url=127.0.0.1:{free_port()}", servers=[server.url])

    assert (result.status, "connection refused" in result.stderr) == (3, True)
    assert added(result, options) == [["--raw"]]


@pytest.mark.long
def test_each_model_of_several_servers_gets_a_command_that_works(first_run, scripted):
    servers = [scripted().url, scripted(dialect="ollama", models=("a:1", AWKWARD_MODEL)).url]

    result = first_run("--raw", servers=servers)

    assert result.status == 2
    planned = [(facts["backend"], facts["model_name"]) for facts in map(paste, commands(result))]
    assert planned == [("llama-server", "scripted"), ("ollama", "a:1"), ("ollama", AWKWARD_MODEL)]


def test_a_misnamed_model_is_replaced_by_the_nearest_first(first_run, options, scripted):
    models = (*(f"other-{number}" for number in range(11)), "qwen3:8b")

    result = first_run("--model", "qwen3:8", "--raw", servers=[scripted(dialect="ollama", models=models).url])

    assert result.status == 2
    assert added(result, options)[0] == ["--raw", "--model", "qwen3:8b"]
    assert (len(commands(result)), "It has 2 more models" in result.stderr) == (10, True)
