"""Which contenox `certify` uses, and what to do when there is none or there are several."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from ctxcert.errors import CannotMeasure
from ctxcert_agent.callers.generations import generation_of, read_version
from ctxcert_agent.failure import Failure
from ctxcert_cli.certify.command_line import command_with, given_options

# From the README of contenox v1.0.0.
INSTALL_COMMAND = "curl -fsSL https://contenox.com/install.sh | sh"
_RELEASES = "https://github.com/contenox/contenox/releases"
_INSTALLERS_FOLDER = "~/.local/bin"  # where the installer puts it if it cannot write to /usr/local/bin


def how_to_get() -> list[str]:
    """Return the lines that say how to install contenox, or how to use one that is installed outside PATH."""
    for program in _programs_in([os.path.expanduser(_INSTALLERS_FOLDER)]):  # noqa: PTH111 (Path raises without a home)
        return [f"There is one at {program}. To use it, run:", f"  {command_with({'--contenox': str(program)})}"]
    return [
        f"Install it with its makers' script, or download it from {_RELEASES}:",
        f"  {INSTALL_COMMAND}",
        "If it is installed in another place, name it with --contenox PATH.",
    ]


async def check_choice(program: Path, backend: str, *, can_be_raw: bool, say: Callable[[str], None]) -> None:
    """Raise CannotMeasure if the program cannot drive this backend. Otherwise name any other on PATH that can.

    The first on PATH is used, as a shell would, so that the record is about the contenox that the user runs.
    """
    others = [each for each in _programs_in(os.get_exec_path()) if each.resolve() != program.resolve()]
    try:
        version = await _usable_version(program, backend)
    except Failure as failure:
        lines = [str(failure), *await _offers(others, backend)]
        if can_be_raw:
            lines += how_to_go_without()
        raise CannotMeasure("\n".join(lines)) from None
    if "--contenox" not in given_options() and (offers := await _offers(others, backend)):
        for line in [f"Using contenox {version} at {program}, the first on PATH.", *offers]:
            say(line)


def how_to_go_without() -> list[str]:
    return [
        "To measure the server without contenox, which gives a provisional result and no certificate, run:",
        f"  {command_with({'--raw': True}, without=['--contenox'])}",
    ]


def _programs_in(folders: Iterable[str]) -> list[Path]:
    """Return the contenox programs in these folders. One that several links lead to is listed once."""
    programs: dict[Path, Path] = {}
    for folder in folders:
        if found := shutil.which("contenox", path=folder):
            programs.setdefault(Path(found).resolve(), Path(found).absolute())
    return list(programs.values())


async def _usable_version(program: Path, backend: str) -> str:
    """Return a program's version. Raises Failure if it is not contenox, or cannot drive this backend."""
    version = await read_version(program)
    generation_of(version, backend)
    return version


async def _offers(programs: list[Path], backend: str) -> list[str]:
    """Return the command for each of these programs that can drive the backend."""
    lines = []
    for program in programs:
        try:
            version = await _usable_version(program, backend)
        except Failure:
            continue
        lines.append(f"To use contenox {version} at {program} instead, run:")
        lines.append(f"  {command_with({'--contenox': str(program)})}")
    return lines
