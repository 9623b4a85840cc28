"""The docs cannot fall behind the product."""

import re
from pathlib import Path

import click
import pytest

from ctxcert.facts import FACTS
from ctxcert.v1.record_pb2 import Record
from ctxcert_agent.backends.registry import BACKENDS
from ctxcert_aggregator.judge.policy import built_in_profiles
from ctxcert_aggregator.policy_file import ProfileSection, choose_profile
from ctxcert_cli.main import cli

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


def commands(command, name):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def test_every_command_and_option_is_documented():
    text = "\n".join(page.read_text() for page in PAGES)
    words = {name for name, _ in commands(cli, "ctxcert")}
    words |= {
        max(option.opts, key=len)
        for _, command in commands(cli, "ctxcert")
        for option in command.params
        if isinstance(option, click.Option) and not option.hidden
    }

    assert sorted(word for word in words if word not in text) == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("facts.md", FACTS),
        ("policy.md", [*ProfileSection.model_fields, *built_in_profiles()]),
        ("record.md", Record.DESCRIPTOR.fields_by_name),
        ("backends.md", BACKENDS),
        (
            "method.md",
            [
                "fit",
                "decode_bound",
                "fallback",
                "clamp",
                "first_output",
                "decode",
                "turn",
                "quality",
                "stability",
                "warm_state",
            ],
        ),
    ],
)
def test_every_name_has_its_place(page, names):
    text = (ROOT / "docs" / page).read_text()

    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


def test_the_documented_defaults_are_the_defaults(tmp_path):
    (tmp_path / "p.toml").write_text(re.search(r"```toml\n(.*?)```", (ROOT / "docs/policy.md").read_text(), re.S)[1])

    assert choose_profile(tmp_path / "p.toml", None) == built_in_profiles()["agentic"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
