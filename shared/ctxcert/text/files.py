"""Reading a file up to a limit, and a text file as people save it."""

import codecs
import os
import re
import select
import stat
import sys
from pathlib import Path
from typing import BinaryIO

from ctxcert import limits
from ctxcert.errors import ConfigError

_READ_BYTES = 2**20


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """Return a file's bytes. Raises OSError, and ConfigError for a file past the limit or a pipe without a writer."""
    with open(path, "rb", opener=_open_without_waiting) as file:
        status = os.fstat(file.fileno())
        if status.st_size > limit_bytes:
            raise _too_large(str(path), limit_bytes)
        is_pipe = stat.S_ISFIFO(status.st_mode)
        if is_pipe:  # its writer may be just starting; one that has started is waited for while we read
            arrival = select.poll()
            arrival.register(file, select.POLLIN)
            arrival.poll(limits.PIPE_WRITER_S * 1000)
        os.set_blocking(file.fileno(), True)
        data = _read_at_most(file, str(path), limit_bytes)
    if is_pipe and not data:
        raise ConfigError(f"{path} is a pipe, and nothing was written to it")
    return data


def read_stdin(limit_bytes: int) -> bytes:
    """Return all of stdin. Raises ConfigError past the limit."""
    return _read_at_most(sys.stdin.buffer, "stdin", limit_bytes)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _read_at_most(file: BinaryIO, name: str, limit_bytes: int) -> bytes:
    pieces = []
    size_bytes = 0
    while piece := file.read(_READ_BYTES):
        pieces.append(piece)
        size_bytes += len(piece)
        if size_bytes > limit_bytes:
            raise _too_large(name, limit_bytes)
        if len(piece) < _READ_BYTES:  # the end, which a terminal would want to be told twice
            break
    return b"".join(pieces)


def _too_large(name: str, limit_bytes: int) -> ConfigError:
    return ConfigError(
        f"{name} is larger than {limits.in_mib(limit_bytes)}, the limit for this input",
        "check that it is the right file",
    )


def read_text(path: Path, limit_bytes: int = limits.SETTINGS_FILE_BYTES) -> str:
    """Return a file's text, with every line ending made a newline.

    It may be UTF-8 with or without a byte order mark, or the UTF-16 that Windows tools write.
    """
    try:
        data = read_bytes(path, limit_bytes)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8", "save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)
