"""Writing the files that a user asks for: reports, exports and first config files."""

import os
import stat
import tempfile
from pathlib import Path

import click

from ctxcert.errors import ConfigError
from ctxcert.system.state import replacing
from ctxcert.text.printable import printable

FORMAT_NAMES = ["html", "md", "csv", "json"]
_SUFFIX_ALIASES = {"": "html", "htm": "html", "markdown": "md"}


def format_of(path: Path | None) -> str:
    """Return the format that a file's suffix asks for, and HTML where there is none."""
    suffix = path.suffix.lower().removeprefix(".") if path else ""
    name = _SUFFIX_ALIASES.get(suffix, suffix)
    if name not in FORMAT_NAMES:
        raise ConfigError(f"cannot write {path}: a report's name ends in one of .{', .'.join(FORMAT_NAMES)}")
    return name


def check_writable(path: Path) -> None:
    """Raise if `write` would fail. This leaves no file behind, and does not touch an earlier report."""
    if str(path) == "-":
        raise ConfigError("--report needs a file's name, since stdout is for the result")
    try:
        if path.is_dir():
            raise ConfigError(f"cannot write {path}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise ConfigError(f"cannot write {path}: it is read-only")
        if path.suffix == ".db":
            raise ConfigError(f"cannot write {path}: that is the name of a store", "end it in .html")
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=_real_path(path).parent).close()
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, text: str) -> None:
    """Write a file whole or not at all. A file that it replaces keeps its permissions."""
    check_writable(path)
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(text.encode())
            return
        mode = _mode_for(path)
        with replacing(_real_path(path)) as partial:
            partial.write_bytes(text.encode())
            partial.chmod(mode)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def write_report(path: Path, text: str, *, inputs: list[str], verdict: str = "") -> None:
    """Write a report and say so on stderr, unless that would replace one of the records that it was made from."""
    if any(_real_path(path) == _real_path(Path(name)) for name in inputs):
        raise ConfigError(f"{path} is the record itself", "write to another file")
    write(path, text)
    click.echo(printable(f"Wrote {path}. {verdict}".strip()), err=True)


def write_config(path: Path, text: str) -> None:
    """Write a service's first config file, and say so on stderr."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o644)  # whatever root's umask, the service has to read it
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}", "try as root, or pass --config") from None
    click.echo(f"Wrote {path}.", err=True)


def _is_stream(path: Path) -> bool:
    """Return whether a path is a pipe or a device such as /dev/stdout, which must be written to and not replaced."""
    if not path.exists():
        return False
    return not path.is_file() or str(path.parent) in ("/dev", "/dev/fd")


def _real_path(path: Path) -> Path:
    """Follow links. Path.resolve would raise on a loop of them."""
    return Path(os.path.realpath(path))


def _mode_for(path: Path) -> int:
    if path.exists():
        return stat.S_IMODE(path.stat().st_mode)
    umask = os.umask(0o077)  # it can only be read by setting it
    os.umask(umask)
    return 0o666 & ~umask
