"""No guide and no block goes untested, and the index lists every page."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.guides.pages import LANGUAGES, NOT_RUN, PAGES, ROOT, blocks_of, follow, missing_parts
from tests.support.tools import need


def test_a_test_follows_every_guide():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_follow_*.py"))

    assert set(re.findall(r'with follow\("(.+?)"\)', tests)) == set(PAGES)


@pytest.mark.parametrize("name", PAGES)
def test_every_block_is_of_a_kind_that_is_followed(name):
    blocks = blocks_of(name)

    assert 2 * len(blocks) == PAGES[name].read_text().count("```")
    assert {block.language for block in blocks} <= LANGUAGES


def test_a_block_that_is_left_over_fails_the_test():
    with pytest.raises(AssertionError, match="no test follows these blocks"), follow("gate-an-upgrade.md"):
        pass


def test_shown_output_may_differ_only_in_figures_and_omissions():
    printed = "TIER  TIME\n16k   1.5 s  pass, with room\n32k   20 ms  fail\n"

    assert missing_parts("16k 900 ms pass...\n32k 3 s fail", printed) == []
    assert missing_parts("64k 1.5 s pass", printed) == ["64k 1.5 s pass"]
    assert missing_parts("32k 20 ms fail\nTIER", printed) == ["TIER"]


def test_each_command_that_is_left_out_stands_in_a_guide():
    commands = {line for name in PAGES for block in blocks_of(name) for line in block.commands}

    assert set(NOT_RUN) <= commands


@pytest.mark.parametrize(("target", "command"), [("demo", ".venv/bin/ctxcert certify --demo\n"), ("test", "pytest")])
def test_the_readmes_make_targets_exist(target, command):
    argv = [need("make"), "--dry-run", "--directory", ROOT, target]

    assert command in subprocess.run(argv, capture_output=True, text=True, check=True).stdout


def test_the_index_lists_every_page():
    docs = ROOT / "docs"
    pages = {str(page.relative_to(docs)) for page in docs.rglob("*.md")} - {"README.md"}
    # The generated pages of the commands have an index of their own.
    pages = {page for page in pages if not page.startswith("reference/commands/") or page.endswith("/README.md")}

    assert pages - set(re.findall(r"\]\(([^)#]+)", (docs / "README.md").read_text())) == set()
