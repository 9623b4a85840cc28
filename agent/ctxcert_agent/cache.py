"""Results that are slow to get and safe to lose, kept in the state directory."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path


class Cache:
    """An append-only file of keys and values. A torn or unwritable line only costs the work again."""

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
        self._values[_hashed(key)] = value
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps([_hashed(key), value]) + "\n")


def _hashed(key: str) -> str:
    """Keys may hold the operator's code, which is never written down."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]


def weights_digest(files: Sequence[Path], cache_dir: Path) -> str:
    """The SHA-256 of the file, or for several files, of their digests one to a line. Each is hashed once."""
    cache = Cache(cache_dir / "digests.jsonl")
    digests = []
    for path in files:
        stat = path.stat()
        # ctime too, since copying over a file can preserve its size and modification time.
        key = f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        if (digest := cache.get(key)) is None:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            cache.put(key, digest)
        digests.append(digest)
    if len(digests) == 1:
        return f"sha256:{digests[0]}"
    return "sha256:" + hashlib.sha256("\n".join(digests).encode()).hexdigest()
