"""A copy of the admins' decisions outside the store, so that a restore can say which of them it undoes.

The file has one entry of the audit log to a line, as JSON.
"""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import structlog
from google.protobuf import json_format

from ctxcert.errors import ConfigError
from ctxcert.v1.admin_service_pb2 import AuditEntry
from ctxcert_aggregator.admin.authority import Authority
from ctxcert_aggregator.store import audit
from ctxcert_aggregator.store.db.core import Store, StoreFailed

log = structlog.get_logger()

# Tokens and requests to measure are left out: a restore voids every token, and has every cell measured again.
_ACTIONS = (
    "node.join",
    "node.pause",
    "node.resume",
    "node.remove",
    "certificate.revoke",
    "policy.apply",
    "key.rotate",
    "ca.rotate",
)
_REST_S = 0.5
_AFTER_FAILURE_S = 5


def file_in(state_dir: Path, authority: Authority) -> Path:
    """Return the file of the fleet that this CA founded. Its name keeps it from passing for another fleet's."""
    return state_dir / f"decisions-{authority.pin[:12]}.jsonl"


def read(path: Path) -> list[AuditEntry] | None:
    """Return the decisions in a file, oldest first, or None if there is no file."""
    try:
        lines = path.read_bytes().splitlines()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    by_sequence = {}
    for line in lines:
        with contextlib.suppress(json_format.ParseError, UnicodeDecodeError):  # cut short, and then written again
            entry = json_format.Parse(line, AuditEntry(), ignore_unknown_fields=True)
            by_sequence[entry.sequence] = entry
    return list(by_sequence.values())


async def keep_copying(store: Store, path: Path) -> None:
    """Copy each decision from the audit log to the file, those of other replicas too, until cancelled."""
    changed = asyncio.Event()
    store.listeners.append(lambda _: changed.set())
    copied_to = max((entry.sequence for entry in read(path) or ()), default=0)
    try:
        while True:
            changed.clear()
            try:
                copied_to = await _copy(store, path, copied_to)
            except (StoreFailed, OSError) as error:
                log.error("the admins' decisions cannot be copied", path=str(path), error=str(error))
                await asyncio.sleep(_AFTER_FAILURE_S)
            else:
                await asyncio.sleep(_REST_S)
                await changed.wait()
    finally:
        with contextlib.suppress(StoreFailed, OSError):
            await _copy(store, path, copied_to)


async def _copy(store: Store, path: Path, copied_to: int) -> int:
    """Append the decisions after a number of the audit log, and return the log's last number."""
    last, entries = await audit.since(store, copied_to, _ACTIONS)
    if entries or not path.exists():  # an empty file says that nothing was decided
        await asyncio.to_thread(_append, path, entries)
    return last


def _append(path: Path, entries: Sequence[AuditEntry]) -> None:
    # Each line begins with its line break, so that it never continues one that a crash or a full disk cut short.
    text = "".join("\n" + json_format.MessageToJson(entry, indent=None) for entry in entries)
    with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
