"""A command from the warm servers (support/warm.py) behaves as a real process does. The other tests rest on that."""

import signal
import subprocess

import pytest

from tests.support import warm
from tests.support.command import command_line, ctxcert, environment, is_running, wait_until, write_policy


@pytest.mark.parametrize(
    "arguments", [["--version"], ["nodes", "list", "--state-dir", "."], ["certify", "--policy", "policy.toml"]]
)
def test_output_status_environment_and_directory_are_those_of_a_real_process(arguments, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "policy.toml").write_text("[profiles.test]\nunheard_of = 1")
    env = {"XDG_STATE_HOME": str(folder)}

    assert ctxcert(*arguments, env=env) == ctxcert(*arguments, env=env, real_process=True)


def test_a_variable_that_python_reads_at_start_up_gets_a_real_process():
    assert "import time:" in ctxcert("--version", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)])
def test_the_worker_is_forked_too_and_a_signal_ends_both(scripted, tmp_path, number, status):
    backend = scripted(on_turn=lambda turn: "hang")
    arguments = ["certify", "--raw", "--url", backend.url, "--policy", write_policy(tmp_path), "--state-dir", tmp_path]
    env = environment()
    with subprocess.Popen(command_line(arguments, env, real_process=False), env=env) as launcher:
        wait_until(lambda: backend.turns)
        started = warm.descendants(launcher.pid)
        command_lines = [" ".join(process.cmdline()) for process in started]
        launcher.send_signal(number)

    assert launcher.returncode == status
    assert any("warm_server.py worker" in line for line in command_lines)
    wait_until(lambda: not any(map(is_running, started)), 20)
