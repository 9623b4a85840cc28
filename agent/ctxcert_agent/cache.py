"""Results that are slow to get and safe to lose, and telling whether the files behind them have changed."""

import contextlib
import errno
import functools
import hashlib
import json
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
_CLOCK_STEP_S = 2  # of the file system whose timestamps are the least exact


class Cache:
    """An append-only file of keys and values. If a line is damaged or lost, its work is just done again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, str] = {}
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, TypeError):
                    key, value = json.loads(line)
                    self._values[key] = value

    def get(self, key: str) -> str | None:
        return self._values.get(_hashed(key))

    def put(self, key: str, value: str) -> None:
        hashed_key = _hashed(key)
        if self._values.get(hashed_key) == value:
            return
        self._values[hashed_key] = value
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps([hashed_key, value]) + "\n")


def _hashed(key: str) -> str:
    """Return what is stored for a key. Keys may hold the operator's code, which is never written down."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]


def _stamp(path: Path) -> str:
    """Return a text that differs once the file has changed."""
    stat = path.stat()
    # ctime too, since copying over a file can preserve its size and modification time.
    return f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def state_of(files: Iterable[Path]) -> str | None:
    """Return a digest that differs once any of the files has changed.

    It is None when a file is missing, or so new that a further change might not show in its timestamps.
    """
    state = hashlib.sha256()
    settled_before = time.time() - _CLOCK_STEP_S
    try:
        for path in files:
            state.update(f"{path!r} {_stamp(path)}".encode())
            if path.stat().st_ctime > settled_before:
                return None
    except OSError:
        return None
    return state.hexdigest()


def unless_unchanged(read: Callable[[Path], T], files: Callable[[Path], Iterable[Path]]) -> Callable[[Path], T]:
    """Return a version of `read` that reuses its result for a path while that path's `files` stay unchanged."""

    @functools.lru_cache(maxsize=256)
    def read_once(path: Path, _state: str) -> T:
        return read(path)

    def read_if_changed(path: Path) -> T:
        state = state_of(files(path))
        if state is None:
            return read(path)
        return read_once(path, state)

    return read_if_changed


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal. Raises OSError, also for a pipe or a device."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_digest(files: Sequence[Path], cache_dir: Path) -> str:
    """Return the SHA-256 of the file, or for several files, of their digests one to a line. Each is hashed once."""
    cache = Cache(cache_dir / "digests.jsonl")
    digests = []
    for path in files:
        key = _stamp(path)
        digest = cache.get(key)
        if digest is None:
            digest = file_digest(path)
            cache.put(key, digest)
        digests.append(digest)
    if len(digests) == 1:
        return f"sha256:{digests[0]}"
    return "sha256:" + hashlib.sha256("\n".join(digests).encode()).hexdigest()
