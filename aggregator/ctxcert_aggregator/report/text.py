"""Escaping for names and errors. They come from other programs and hosts, and must stay text in every output."""

import re

from ctxcert.text.printable import printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_MARKDOWN = re.compile(
    r"""[\\`*\[\]|~$#]
    | (?<![^\W_])_ | _(?![^\W_])    # inside a word it does nothing
    | :(?=//) | (?<=www)\. | @      # bare links
    | ^[-+=] | (?<=\d)[.)](?=\s)""",
    re.VERBOSE | re.IGNORECASE,
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def markdown_text(text: str) -> str:
    """Return a text that Markdown shows as it is written."""
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text).strip())
    return re.sub("[&<>]", lambda match: _ENTITIES[match[0]], escaped)


def spreadsheet_text(text: str) -> str:
    """Return a text that a spreadsheet does not take for a formula."""
    return _FORMULA.sub(r"\1'", printable(text))
