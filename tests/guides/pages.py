"""Reading a guide's blocks from its page, and following them in order.

An `sh` block is run line by line. A `toml`, `python` or `go` block is saved under the name in its first line. A `text`
block must be part of what the `sh` block before it printed, apart from figures and whatever `...` stands for.
"""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs/guides").glob("*.md"))]}
LANGUAGES = {"sh", "text", "toml", "python", "go"}

# The only commands that these tests leave out. For `systemctl`, see computer.py.
NOT_RUN = {
    "curl -fsSL https://contenox.com/install.sh | sh": "it downloads contenox",
    "pip install /src/ctxcert": "the fixture `installed` has built and installed the package",
    "make demo": "tests/engine runs its command",
    "make test": "it is this suite",
    "apt install ./ctxcert_0.3.0_amd64.deb": "tests/install/test_debian.py runs it",
}


class Block(NamedTuple):
    heading: str
    language: str
    text: str

    @property
    def commands(self):
        """Its lines, without their comments."""
        lines = [re.sub(r"(^|\s+)# .*", "", line) for line in self.text.splitlines()]
        return [line for line in lines if line]

    @property
    def file_name(self):
        return re.match(r"(?:#|//) (\S+)\n", self.text)[1]


def blocks_of(name):
    blocks = []
    heading = ""
    for match in re.finditer(r"^#+ ([^\n]+)|^ *```(\w*)\n(.*?)^ *```", PAGES[name].read_text(), re.M | re.S):
        if match[1]:
            heading = match[1]
        else:
            blocks.append(Block(heading, match[2], match[3]))
    return blocks


def _without_figures(text):
    """Return the text with single spaces, and with # for each number or time. A tier, such as 16k, stays."""
    text = re.sub(r"(?<![\d.,])\d+([.,]\d+)*(?![\dk])( (ms|s|min|h)\b)?", "#", text)
    return " ".join(text.split())


def missing_parts(shown, printed):
    """Return the parts of a page's output that were not printed, or not in that order."""
    rest = _without_figures(printed)
    missing = []
    for part in re.split(r"\n|\.\.\.", shown):
        if not part.strip():
            continue
        _, found, after = rest.partition(_without_figures(part))
        if found:
            rest = after
        else:
            missing.append(part)
    return missing


class Guide:
    def __init__(self, name):
        self.blocks = blocks_of(name)
        self.not_printed = []

    def section(self, heading, computer, status=0):
        """Follow the page's next section on a computer, and return what it printed. The last command gives `status`."""
        assert self.blocks[0].heading == heading
        outputs = []
        while self.blocks and self.blocks[0].heading == heading:
            block = self.blocks.pop(0)
            if block.language == "text":
                self.not_printed += missing_parts(block.text, outputs[-1])
            elif block.language == "sh":
                commands = [command for command in block.commands if command not in NOT_RUN]
                outputs.append("".join(computer.run(each, status if each == commands[-1] else 0) for each in commands))
            else:
                computer.save(block.file_name, block.text)
        return "".join(outputs)


@contextlib.contextmanager
def follow(name):
    """Give a guide, and check at the end that all of it was followed and that its outputs are true."""
    guide = Guide(name)
    yield guide
    assert guide.blocks == [], f"no test follows these blocks of {name}"
    assert guide.not_printed == [], f"{name} shows output that was not printed"
