"""The docs cannot fall behind the product."""

import re
import shlex
import subprocess
from pathlib import Path
from typing import get_args

import click
import pytest

from ctxcert import limits
from ctxcert.facts import FACTS
from ctxcert.text.toml import Section
from ctxcert.v1.record_pb2 import Record
from ctxcert_agent.backends.registry import BACKENDS
from ctxcert_agent.config import AgentFile
from ctxcert_aggregator.config.dashboard import DashboardSettings
from ctxcert_aggregator.config.file import AggregatorConfig
from ctxcert_aggregator.judge.gates.table import GATES
from ctxcert_aggregator.policy.file import PolicyFile, ProfileSection, choose_profile
from ctxcert_aggregator.policy.profiles import built_in_profiles
from ctxcert_aggregator.web.metrics import METRICS
from ctxcert_cli.main import cli
from tests.support.command import CTXCERT, environment
from tests.support.tools import need

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def commands(command, name):
    """Yield a command and all those below it, each with its full name. This imports every command."""
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def keys(section):
    for name, field in section.model_fields.items():
        yield field.alias or name
        yield from keys_within(field.annotation)


def keys_within(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield from keys(annotation)
    for inner in get_args(annotation):
        yield from keys_within(inner)


def test_the_searches_find_what_they_look_for():
    assert {"address", "timezone", "token_file"} < set(keys(AggregatorConfig))


@pytest.mark.parametrize("file", [AggregatorConfig, AgentFile, PolicyFile])
def test_every_config_key_is_documented(file):
    code = " ".join(re.findall(r"`([^`\n]+)`", "\n".join(page.read_text() for page in PAGES)))

    assert set(keys(file)) - set(re.findall(r"\w+", code)) - {"profiles"} == set()


def test_every_command_and_option_is_documented():
    text = "\n".join(page.read_text() for page in PAGES)
    words = {name for name, _ in commands(cli, "ctxcert")}
    words |= {
        max(option.opts, key=len)
        for _, command in commands(cli, "ctxcert")
        for option in command.params
        if isinstance(option, click.Option) and not option.hidden
    }

    assert sorted(word for word in words if not re.search(rf"{word}(?![\w-])", text)) == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/facts.md", FACTS),
        ("reference/policy.md", [*ProfileSection.model_fields, *built_in_profiles()]),
        ("reference/record.md", Record.DESCRIPTOR.fields_by_name),
        ("explanation/backends.md", BACKENDS),
        ("reference/servers.md", BACKENDS),
        ("explanation/method.md", [gate.name for gate in GATES]),
        ("reference/dashboard.md", [*DashboardSettings.model_fields, *(f"ctxcert_{name}" for name in METRICS)]),
        ("reference/dashboard.md", re.findall(r"alert: (\w+)", (ROOT / "deploy/alerts.yml").read_text())),
    ],
)
def test_every_name_has_its_place(page, names):
    text = (ROOT / "docs" / page).read_text()

    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


def test_the_documented_limits_are_the_limits():
    units = {"": 1, "KiB": 2**10, "MiB": 2**20, "s": 1}
    rows = re.findall(r"\| ([\d,]+) ?(\w*) \|.*\| `([A-Z_]+)` \|", (ROOT / "docs/reference/limits.md").read_text())

    documented = {name: int(number.replace(",", "")) * units[unit] for number, unit, name in rows}

    assert documented == {name: value for name, value in vars(limits).items() if re.fullmatch("[A-Z][A-Z_]+", name)}


def test_the_documented_defaults_are_the_defaults(tmp_path):
    (tmp_path / "p.toml").write_text(
        re.search(r"```toml\n(.*?)```", (ROOT / "docs/reference/policy.md").read_text(), re.S)[1]
    )

    assert choose_profile(tmp_path / "p.toml", None) == built_in_profiles()["agentic"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_readmes_commands_run(tmp_path, scripted, stand_in):
    """Each ctxcert line runs as written but for the URL. Make only plans: one target is this suite, and the other's
    command is run by tests/engine."""
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.S)
    lines = [line for block in blocks for line in block.splitlines() if line.strip()]
    backend = scripted(decode_ms=0)
    env = environment(XDG_STATE_HOME=str(tmp_path), PATH=f"{stand_in.parent}:{environment()['PATH']}")
    said = ""
    for line in lines:
        program, *words = shlex.split(re.sub(r"http://\S+", backend.url, line), comments=True)
        assert program in ("make", ".venv/bin/ctxcert"), f"this test cannot run {line!r} yet"
        start = [need("make"), "--dry-run", "--directory", ROOT] if program == "make" else [CTXCERT]
        done = subprocess.run([*start, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        said += done.stdout

    assert ".venv/bin/ctxcert certify --demo\n" in said
    assert "4k tokens (profile interactive, one user). " in said
    assert ". 8k failed: the server's context window is too small (gate clamp)." in said
    assert "| Provisional | 4k |" in said
    assert "provisionally 4k tokens of context, not 8k" in (tmp_path / "report.html").read_text()
