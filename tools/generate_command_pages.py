"""Write the pages of docs/reference/commands from the commands' help: `generate_command_pages.py [FOLDER]`.

It does not use click's formatted help, which depends on the terminal and on click's version.
"""

import inspect
import re
import sys
from pathlib import Path

import click

from ctxcert_cli.main import COMMANDS, cli

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "reference" / "commands"
NOTICE = "<!-- `make docs` writes this page from the help text in cli/ctxcert_cli. Do not edit it. -->"
INDEX_NOTES = (
    "Each page below has the same text as the command's `--help`. `ctxcert --version` prints the version. "
    "A size such as `32k` is in tokens, and k is 1,024. A duration is written as `90s`, `30m`, `12h` or `7d`. "
    "The [glossary](../../glossary.md) explains the terms."
)
# What Markdown would hide or change outside a code span: an option, a path, a pattern or an address.
LITERAL = re.compile(r"`[^`]*`|(?<![\w-])--[a-z-]+|(?<!\S)(?:~?/|\$)[\w./-]*\w|'[^' ]*\*[^' ]*'")


def prose(text: str) -> str:
    """Return a paragraph of help as one line of Markdown."""
    line = " ".join(text.split())
    line = re.sub(r"\[default: (.*)\]$", r"Default: \1.", line)
    return LITERAL.sub(lambda match: "`" + match[0].strip("`'") + "`", line)


def paragraphs(text: str | None) -> list[str]:
    """Return help text as blocks of Markdown. Examples, and text that click does not wrap, become code blocks."""
    blocks = []
    for paragraph in filter(None, inspect.cleandoc(text or "").split("\n\n")):
        kept = paragraph.removeprefix("\b\n")
        if kept.startswith("Example"):
            lines = kept.partition(":")[2].strip().splitlines()
            blocks.append("\n".join(["```sh", *(line.strip() for line in lines), "```"]))
        elif kept != paragraph:
            blocks.append(f"```text\n{kept}\n```")
        else:
            blocks.append(prose(paragraph))
    return blocks


def placeholder(parameter: click.Parameter) -> str:
    """Return the word that stands for a parameter's value."""
    if parameter.metavar:
        return parameter.metavar.strip("[]")
    if isinstance(parameter.type, click.Choice):
        return "|".join(parameter.type.choices)
    if isinstance(parameter, click.Argument):
        return str(parameter.name).upper()
    return parameter.type.name.upper()


def usage(name: str, command: click.Command) -> str:
    words = [name]
    if any(isinstance(parameter, click.Option) for parameter in command.params):
        words.append("[OPTIONS]")
    for argument in command.params:
        if isinstance(argument, click.Argument):
            word = placeholder(argument) + ("..." if argument.nargs == -1 else "")
            words.append(word if argument.required else f"[{word}]")
    return f"Usage: `{' '.join(words)}`"


def option_row(option: click.Option) -> str:
    name = ", ".join(option.opts)
    if not option.is_flag:
        name += " " + placeholder(option)
    meaning = prose(option.help or "")
    if option.show_default:  # other defaults may be worked out from this machine, so their help describes them
        meaning += f" Default: `{option.default}`."
    if option.required:
        meaning += " Required."
    cells = [cell.replace("|", "\\|") for cell in (f"`{name}`", meaning)]
    return f"| {' | '.join(cells)} |"


def section(name: str, command: click.Command, heading: str) -> list[str]:
    """Return the blocks that describe a command and its subcommands."""
    title = f"{heading} {name}"
    if isinstance(command, click.Group):
        blocks = [title, *paragraphs(command.help)]
        for word, child in command.commands.items():
            blocks += section(f"{name} {word}", child, heading + "#")
        return blocks
    blocks = [title, usage(name, command), *paragraphs(command.help), *paragraphs(command.epilog)]
    rows = [option_row(each) for each in command.params if isinstance(each, click.Option) and not each.hidden]
    if rows:
        blocks.append("\n".join(["| Option | Meaning |", "|---|---|", *rows]))
    return blocks


def index() -> list[str]:
    rows = [f"| [`ctxcert {name}`]({name}.md) | {prose(summary)} |" for name, summary in COMMANDS.items()]
    return ["# Commands", INDEX_NOTES, "\n".join(["| Command | What it does |", "|---|---|", *rows])]


def write_pages(folder: Path = FOLDER) -> None:
    pages = {f"{name}.md": section(f"ctxcert {name}", cli.commands[name], "#") for name in COMMANDS}
    pages["README.md"] = index()
    folder.mkdir(exist_ok=True)
    for old in folder.glob("*.md"):
        if old.read_text(encoding="utf-8").startswith(NOTICE):
            old.unlink()
    for name, blocks in pages.items():
        (folder / name).write_text("\n\n".join([NOTICE, *blocks]) + "\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    write_pages(*map(Path, sys.argv[1:]))
