"""The files of the answer cache: each a proto message after its SHA-256."""

import contextlib
import hashlib
from pathlib import Path

import structlog
from google.protobuf.message import Message

from ctxcert.system.state import write_durably

log = structlog.get_logger()

RECEIVED_FILE = "certificates.pb"
STATEMENT_FILE = "statement.pb"  # apart from the answers, since it is small and changes often
LOCAL_CELLS_FILE = "cells.pb"
FORMER_CELLS_FILE = "former-cells.pb"
_DIGEST_BYTES = 32


def read(path: Path) -> bytes:
    """Return the serialised message in a file. One that is missing or damaged reads as empty."""
    try:
        content = path.read_bytes()
    except OSError:
        return b""
    digest = content[:_DIGEST_BYTES]
    data = content[_DIGEST_BYTES:]
    if hashlib.sha256(data).digest() != digest:
        log.error("a cache file is damaged, and is ignored", path=str(path))
        return b""
    return data


def write(path: Path, message: Message) -> None:
    """Save a message. If that fails, delete the old file, which could undo a revocation after a restart."""
    data = message.SerializeToString()
    try:
        write_durably(path, hashlib.sha256(data).digest() + data)
    except OSError as error:
        log.error("cannot write a cache file", path=str(path), error=error.strerror)
        with contextlib.suppress(OSError):
            path.unlink()


def forget_answers(state_dir: Path) -> None:
    """Delete the saved answers. After a join, they may be those of another fleet."""
    (state_dir / RECEIVED_FILE).unlink(missing_ok=True)
