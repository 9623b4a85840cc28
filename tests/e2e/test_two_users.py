"""The agent has a user of its own, and modeld's lease, weights and contenox are in a developer's private home."""

import contextlib
import json
import os
import shutil
import subprocess

import psutil
import pytest

from tests.support.command import ctxcert, wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv, to act as two users"
)
# User ids. No accounts are made for them.
DEVELOPER = 64901
AGENT = 64902


@pytest.fixture
def fleet(real_fleet):
    """The agent starts itself again as its own user, which takes a real process."""
    return real_fleet


def give(folder, uid):
    for path in (folder, *folder.rglob("*")):
        os.chown(path, uid, uid)
        path.chmod(0o700)


def agent_of_its_own(fleet, config):
    fleet.folder.chmod(0o755)
    agent = fleet.add_service("agent", "a")
    agent.state.mkdir()
    give(agent.state, AGENT)
    agent.config.write_text(f"check_interval_s = 2\n{config}")
    agent.joined = ctxcert("agent", "join", fleet.token(), "--name", "a", *agent.where, real_process=True)
    assert {path.stat().st_uid for path in agent.state.rglob("*")} == {AGENT}
    return agent


def tell(editor, method, **params):
    editor.stdin.write(
        json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}).encode() + b"\n"
    )
    editor.stdin.flush()


def ask(editor, method, **params):
    tell(editor, method, **params)
    return next(reply for reply in map(json.loads, editor.stdout) if reply.get("id") == method)


@pytest.mark.long
def test_a_lease_in_a_private_home_is_read(fleet, scripted):
    modeld = scripted(dialect="modeld")
    home = fleet.folder / "home"
    home.mkdir()
    lease = {"instance_id": "one", "renewed_at": "2020-01-01T00:00:00Z", "ttl": 10**18}
    (home / "modeld.lease").write_text(json.dumps(lease | {"meta": {"endpoint": f"127.0.0.1:{modeld.port}"}}))
    give(home, DEVELOPER)
    fleet.start()

    agent = agent_of_its_own(fleet, f'[[backends]]\nurl = "{home}"\nraw = true').start()

    assert "scripted on modeld" in agent.joined.stdout
    wait_until(lambda: fleet.waits("a", "no maintenance window covers the node"))
    assert psutil.Process(agent.process.pid).uids() == (AGENT,) * 3


@pytest.mark.engine
@pytest.mark.alone
@pytest.mark.skipif(
    not (os.environ.get("MODELD_BIN") and os.environ.get("CONTENOX_V036_BIN")),
    reason="MODELD_BIN and CONTENOX_V036_BIN are not both set",
)
def test_a_run_on_a_developers_modeld_yields_when_their_editor_comes_back(fleet):
    from ctxcert_cli.demo.model import demo_model

    home = fleet.folder / "home"
    (home / ".contenox/models/smol").mkdir(parents=True)
    shutil.copy(demo_model(), home / ".contenox/models/smol/model.gguf")
    contenox = shutil.copy(os.environ["CONTENOX_V036_BIN"], home / "contenox")
    give(home, DEVELOPER)
    contenox.chmod(0o755)
    fleet.start('[[windows]]\nstart = "00:00"\nend = "24:00"\ntimezone = "UTC"', policy={"tiers": [512]})
    fleet.folder.chmod(0o755)
    env = {name: value for name, value in os.environ.items() if name in ("PATH", "CONTENOX_LLAMA_BACKEND_DIR")}
    ids = [f"--reuid={DEVELOPER}", f"--regid={DEVELOPER}", "--clear-groups"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def as_developer(*argv, **pipes):
        return subprocess.Popen(["setpriv", *ids, *argv], cwd=home, env=env | {"HOME": str(home)}, **quiet | pipes)

    with contextlib.ExitStack() as stack:
        serve = ["serve", "--data-root", home / ".contenox", "--listen", "127.0.0.1:0"]
        stack.callback(stack.enter_context(as_developer(os.environ["MODELD_BIN"], *serve)).terminate)
        lease = home / ".contenox/modeld.lease"
        wait_until(lambda: lease.exists() and "endpoint" in lease.read_text())
        for arguments in (
            ["config", "set", "update-check", "false"],
            ["init"],
            ["backend", "add", "local", "--type", "llama", "--url", home / ".contenox/models"],
            ["config", "set", "default-provider", "llama"],
            ["config", "set", "default-model", "smol"],
        ):
            assert as_developer(contenox, *arguments).wait() == 0
        agent = agent_of_its_own(fleet, f'contenox = "{contenox}"\n[[backends]]\nurl = "{lease}"').start()
        assert "smol on modeld" in agent.joined.stdout
        assert "provisional" not in agent.joined.stdout
        wait_until(fleet.stored)

        editor = stack.enter_context(as_developer(contenox, "acp", stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(editor.kill)
        ask(editor, "initialize", protocolVersion=1, clientCapabilities={})
        session = ask(editor, "session/new", cwd=str(home), mcpServers=[])["result"]["sessionId"]
        tell(editor, "session/prompt", sessionId=session, prompt=[{"type": "text", "text": "Hello"}])

        wait_until(lambda: agent.said("a user came to modeld"))
        wait_until(lambda: not psutil.Process(agent.process.pid).children())
        agent.stop()
