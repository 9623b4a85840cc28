"""Text from other programs stays text."""

import pytest
from markdown_it import MarkdownIt

from ctxcert_aggregator.report.text import markdown_text


@pytest.mark.parametrize("text", ["# a", "- a", "1. a", "> a", "_a_", "~~a~~", "&lt;", "a\\", "![a](b)", "<b>", "+ a"])
def test_markdown_shows_what_was_written(text):
    _, inline, _ = MarkdownIt("commonmark").enable("strikethrough").parse(markdown_text(text))

    assert [(part.type, part.content) for part in inline.children] == [("text", text)]
