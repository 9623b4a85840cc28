"""The README and the guides for one machine, followed with the installed package."""

import json
import tomllib

import pytest

from tests.guides.pages import follow
from tests.support.models import MODELS, write_gguf

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def test_certify_one_machine_and_apply_the_result(computer, serve, contenox, stand_in):
    """One test, since the later pages start from the first one's certificate and samples."""
    machine = computer()
    server = serve(machine, window=16384)

    with follow("certify-one-machine.md") as guide:
        guide.section("Before you start", machine)
        assert "Nothing was measured." in guide.section("See the plan", machine)
        assert "Provisional, not certified: 16k" in guide.section("Take a quick look", machine)
        assert "Certified for 16k tokens" in guide.section("Certify", machine)
        guide.section("Share the result", machine)
    assert "16k tokens of context, not 32k" in machine.path("report.html").read_text()
    assert "| Certified | 16k |" in machine.path("result.md").read_text()

    machine.run("contenox config set update-check false")
    settings = machine.path(".contenox/agents.toml")
    if contenox == stand_in:  # its `init` writes no files
        settings.parent.mkdir()
        settings.touch()
    machine.run(f"contenox backend add local --type vllm --url {server.url}")
    with follow("apply-to-contenox.md") as guide:
        guide.section("Before you start", machine)
        before = settings.read_text()
        guide.section("See the settings", machine)
        assert settings.read_text() == before
        machine.run("ctxcert settings --check", status=1)
        guide.section("Write them", machine)
        guide.section("Check them later", machine)
    assert tomllib.loads(settings.read_text())["chain"]["max_tokens"] == "2048"
    if contenox != stand_in:
        assert "scripted" in machine.run("contenox config get default-model")

    machine.path("report.html").unlink()
    with follow("README.md") as guide:
        guide.blocks = [block for block in guide.blocks if block.language != "text"]  # that is a real model's verdict
        assert "Certified for 16k tokens" in guide.section("ctxcert", machine)
        guide.section("Tests", machine)
    assert machine.path("report.html").exists()


def test_size_a_server(computer, serve):
    machine = computer()
    serve(machine, kind="shared_backend:Shared", at_once=3, refuses=True, window=4096, decode_ms=1)
    header = MODELS["Qwen3-8B"][1] | {"general.file_type": 15}
    write_gguf(machine.path("qwen3-8b.gguf"), header, [("blk.0.attn_q.weight", 5 * 10**9)])

    with follow("size-a-server.md") as guide:
        guide.section("Rule out what does not fit", machine)
        guide.section("Compare numbers of users", machine, status=1)
        assert "Certified for 4k tokens (profile agentic-2-users" in guide.section("Certify your choice", machine)


def test_gate_an_upgrade(computer, scripted):
    machine = computer()
    backend = scripted(decode_ms=0)
    machine.env["CTXCERT_SEARCH"] = backend.url

    with follow("gate-an-upgrade.md") as guide:
        guide.section("Measure before the upgrade", machine)
        backend.script.build = "b2"
        backend.script.decode_ms = 8
        guide.section("Upgrade, and measure again", machine)
        said = guide.section("Compare", machine, status=1)

    assert said.splitlines()[-1].startswith("Regression in B (tolerance 10%): ")
    assert json.loads(machine.path("before.json").read_text())["provisional_context"] == 4096
    assert "b2" in machine.path("upgrade.html").read_text()
