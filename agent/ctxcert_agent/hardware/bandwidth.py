"""A short measurement of how fast this host reads its main memory."""

import contextlib
import ctypes
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_BYTES_PER_THREAD = 64 * 2**20
_MIN_BYTES = 256 * 2**20  # more than the largest cache of nearly every processor
_MAX_BYTES = 1024 * 2**20
_PASSES = 4


def measure_gb_s(threads: int, spare_bytes: int) -> float | None:
    """Return the best read rate of a few passes, or None if there is too little memory to measure it.

    A pass is a memchr, which only reads, is vectorised, and runs without the GIL.
    """
    wanted_bytes = max(threads * _BYTES_PER_THREAD, _MIN_BYTES)
    size = min(wanted_bytes, _MAX_BYTES, spare_bytes // 4)
    if size < _BYTES_PER_THREAD:
        return None
    libc = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
    libc.memchr.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t]
    part = size // threads

    def fill(_: int) -> bytes:
        return b"\1" * part  # untouched pages would all map to one page of zeros

    def scan(buffer: bytes) -> None:
        libc.memchr(buffer, 0, part)

    best_s = float("inf")
    try:
        with ThreadPoolExecutor(threads) as pool:
            buffers = list(pool.map(fill, range(threads)))
            for _ in range(_PASSES):
                start = time.perf_counter()
                list(pool.map(scan, buffers))
                best_s = min(best_s, time.perf_counter() - start)
    except (MemoryError, RuntimeError):  # a limit on address space or on threads
        return None
    return round(part * threads / best_s / 1e9, 1)


_measured: dict[str, float | None] = {}


def cached_gb_s(key: str, threads: int, spare_bytes: int, cache_dir: Path | None) -> float | None:
    """Return the read rate, measuring it once for each `key`, which names the processor and the boot."""
    file = cache_dir / "memory-bandwidth.json" if cache_dir else None
    if file and (stored := _read_stored(file, key)):
        return stored
    gb_s = _measured.get(key) or measure_gb_s(threads, spare_bytes)
    _measured[key] = gb_s
    if file and gb_s:
        _store(file, key, gb_s)
    return gb_s


def _read_stored(file: Path, key: str) -> float | None:
    try:
        gb_s = float(json.loads(file.read_text())[key])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return gb_s if 0 < gb_s < 1e6 else None


def _store(file: Path, key: str, gb_s: float) -> None:
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps({key: gb_s}))
        partial.replace(file)
