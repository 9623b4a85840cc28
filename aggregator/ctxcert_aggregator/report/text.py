"""Names and errors come from other programs and hosts. In every output they must stay text."""

import re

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


def printable(text: str) -> str:
    """One line, with nothing that steers a terminal or turns the reading direction."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in text)


def markdown_text(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", printable(text).strip())
    return re.sub("[&<>]", lambda match: _ENTITIES[match[0]], escaped)


def spreadsheet_text(text: str) -> str:
    return _FORMULA.sub(r"\1'", printable(text))
