"""The docs cannot fall behind the product."""

import re
import subprocess
import sys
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
from tests.support.command import environment

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
SOURCE_FOLDERS = [
    "agent",
    "aggregator",
    "benchmarks",
    "cli",
    "clients",
    "deploy",
    "proto",
    "shared",
    "systemd",
    "tools",
]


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


def texts(folder):
    return {path.name: path.read_text() for path in folder.glob("*.md")}


def without_code_blocks(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings. A repeated heading gets a number."""
    found = []
    for heading in re.findall(r"^#+ (.*)", without_code_blocks(page), re.M):
        words = re.sub(r"\]\(.*?\)", "", heading)
        found.append(re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-"))
    repeats = {f"{anchor}-{number}" for anchor in found for number in range(1, found.count(anchor))}
    return set(found) | repeats


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or (target.suffix == ".md" and anchor in anchors(target))


def broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", without_code_blocks(page))
    return [link for link in links if not leads_somewhere(link, page)]


def test_the_searches_find_what_they_look_for():
    assert {"address", "timezone", "token_file"} < set(keys(AggregatorConfig))


@pytest.mark.parametrize("file", [AggregatorConfig, AgentFile, PolicyFile])
def test_every_config_key_is_documented(file):
    code = " ".join(re.findall(r"`([^`\n]+)`", "\n".join(page.read_text() for page in MANUAL)))

    assert set(keys(file)) - set(re.findall(r"\w+", code)) - {"profiles"} == set()


def test_the_command_pages_are_up_to_date(tmp_path):
    """If this fails, run `make docs`. The pages must not depend on the home directory or the terminal."""
    env = environment(HOME=str(tmp_path / "home"), XDG_STATE_HOME=str(tmp_path / "state"), COLUMNS="40")

    subprocess.run([sys.executable, ROOT / "tools/generate_command_pages.py", tmp_path / "pages"], env=env, check=True)

    assert texts(ROOT / "docs/reference/commands") == texts(tmp_path / "pages")


def test_every_command_and_option_is_on_its_page():
    for word, top in cli.commands.items():
        page = (ROOT / f"docs/reference/commands/{word}.md").read_text()
        for name, command in commands(top, f"ctxcert {word}"):
            assert f"# {name}\n" in page
            section = page.split(f"# {name}\n")[1].split("\n## ")[0]
            options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
            for option in options:
                assert option.help, (name, option.name)
                assert option.name == "help" or f"| `{', '.join(option.opts)}" in section, (name, option.name)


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


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    (tmp_path / "other.md").write_text("# The cell's `agent.toml`\n```sh\n# comment\n```\n## Twice\n## Twice\n")
    good = ["other.md", "other.md#the-cells-agenttoml", "other.md#twice-1", "#here"]
    bad = ["gone.md", "other.md#comment", "other.md#twice-2", "#twice"]
    (tmp_path / "page.md").write_text("# Here\n" + " ".join(f"[text]({link})" for link in good + bad))

    assert broken_links(tmp_path / "page.md") == bad


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_pages_that_the_source_names_exist():
    files = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    named = {
        (str(path.relative_to(ROOT)), link)
        for path in files
        if path.suffix != ".pyc"
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
    }

    assert ("shared/ctxcert/limits.py", "docs/reference/limits.md") in named
    assert sorted((path, link) for path, link in named if not leads_somewhere(link, ROOT / "README.md")) == []
