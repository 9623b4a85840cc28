"""Refusing an old record that is served again. Its signature is still good, so only a client's memory can tell.

The client keeps a floor for each cell and each question: the lowest sequence number that it still believes. The Go
client makes the same names and reads the same file.
"""

import contextlib
import fcntl
import hashlib
import json
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ctxcert.answers.query import wanted_facts
from ctxcert.errors import ConfigError
from ctxcert.system.state import write_durably
from ctxcert.v1.answer_pb2 import STATE_CERTIFIED, Answer
from ctxcert.v1.certificate_pb2 import STATUS_REVOKED, STATUS_STALE, STATUS_SUPERSEDED
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert.v1.record_pb2 import Record

Floors = dict[str, int]  # by subject
_CELL_PREFIX = "cell/"
_LOCK_RETRY_S = 0.005


class Subjects(NamedTuple):
    """The names of the two floors that a record is held to."""

    cell: str
    question: str  # catches an old record of another cell, such as from before an upgrade


def subjects_of(record: Record, query: Query) -> Subjects:
    wanted = wanted_facts(query)
    asked = [query.node, record.latency_tier]
    for name in sorted(wanted):
        asked.append(f"{name}={wanted[name]}")
    digest = hashlib.sha256("\0".join(asked).encode()).hexdigest()[:32]
    return Subjects(
        cell=f"{_CELL_PREFIX}{record.node}/{record.cell.id}/{record.latency_tier}",
        question=f"question/{digest}",
    )


def has_ended(answer: Answer) -> bool:
    """Return whether the server says that the answer's record will never be valid again."""
    return answer.status in (STATUS_STALE, STATUS_REVOKED, STATUS_SUPERSEDED)


def is_replay(record: Record, query: Query, floors: Floors) -> bool:
    """Return whether the client has already seen this record end, or has seen a newer one."""
    return any(record.sequence < floors.get(subject, 0) for subject in subjects_of(record, query))


def raise_floors(floors: Floors, record: Record, answer: Answer, query: Query) -> None:
    """Raise the floors to a verified record, or past it if it has ended."""
    floor = record.sequence
    if has_ended(answer):
        floor += 1
    subjects = subjects_of(record, query)
    _raise_floor(floors, subjects.cell, floor)
    if answer.current or answer.state == STATE_CERTIFIED:
        _raise_floor(floors, subjects.question, floor)


def _raise_floor(floors: Floors, subject: str, floor: int) -> None:
    floors[subject] = max(floors.get(subject, 0), floor)


def cell_floors(floors: Floors) -> Floors:
    """Return a copy of the floors without those of questions."""
    return {subject: floor for subject, floor in floors.items() if subject.startswith(_CELL_PREFIX)}


class FloorMemory:
    """A client's floors, also kept in a file if one is given. Threads may share the object, and processes the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._floors: Floors = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def editing(self, deadline: float) -> Iterator[Floors]:
        """Yield the floors under a lock, and save them afterwards. `deadline` is on the monotonic clock."""
        with self._lock:
            if not self._path:
                yield self._floors
                return
            with _locked(self._path, deadline):
                saved = _read_floors(self._path)
                for subject, floor in saved.items():
                    _raise_floor(self._floors, subject, floor)
                yield self._floors
                if self._floors != saved:
                    write_durably(self._path, json.dumps(self._floors).encode())


@contextlib.contextmanager
def _locked(path: Path, deadline: float) -> Iterator[None]:
    """Hold the lock file beside `path`. Raise ConfigError if another process has it until the deadline."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(path.name + ".lock").open("a") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise ConfigError(f"another process holds {lock.name}") from None
                time.sleep(_LOCK_RETRY_S)
        yield


def _read_floors(path: Path) -> Floors:
    try:
        floors = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError:
        floors = None
    if not isinstance(floors, dict) or any(type(floor) is not int for floor in floors.values()):
        raise ConfigError(f"{path} is damaged", "delete it")
    return floors
