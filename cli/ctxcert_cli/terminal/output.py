"""Writing a report where the user asked, whole or not at all."""

import os
import stat
import tempfile
from pathlib import Path

from ctxcert.errors import ConfigError
from ctxcert.system.state import replacing

_ALIASES = {"": "html", "htm": "html", "markdown": "md"}
FORMAT_NAMES = ["html", "md", "csv", "json"]


def format_of(path: Path | None) -> str:
    """By the file's suffix, and HTML where it has none."""
    suffix = path.suffix.lower().removeprefix(".") if path else ""
    if (name := _ALIASES.get(suffix, suffix)) not in FORMAT_NAMES:
        raise ConfigError(f"cannot write {path}: a report's name ends in one of .{', .'.join(FORMAT_NAMES)}")
    return name


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which must be written to and not replaced."""
    return path.exists() and (not path.is_file() or str(path.parent) in ("/dev", "/dev/fd"))


def check_writable(path: Path) -> None:
    """It leaves nothing behind, and an earlier report as it was."""
    if str(path) == "-":
        raise ConfigError("--report needs a file's name, since stdout is for the result")
    try:
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise ConfigError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'read-only'}")
        if path.suffix == ".db":
            raise ConfigError(f"cannot write {path}: that is the name of a store; end it in .html")
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def write(path: Path, text: str) -> None:
    check_writable(path)
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(text.encode())
            return
        os.umask(umask := os.umask(0o077))
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o666 & ~umask
        with replacing(Path(os.path.realpath(path))) as partial:
            partial.write_bytes(text.encode())
            partial.chmod(mode)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
