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
_MIN_BYTES, _MAX_BYTES = 256 * 2**20, 1024 * 2**20  # past the last cache of nearly every processor
_PASSES = 4


def measure_gb_s(threads: int, spare_bytes: int) -> float | None:
    """The best of a few passes of memchr, which only reads, is vectorised, and runs without the GIL."""
    size = min(max(threads * _BYTES_PER_THREAD, _MIN_BYTES), _MAX_BYTES, spare_bytes // 4)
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
    """Measure once for each `key`, which names the processor and the boot."""
    file = cache_dir / "memory-bandwidth.json" if cache_dir else None
    if file:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if 0 < (stored := float(json.loads(file.read_text())[key])) < 1e6:
                return stored
    value = _measured[key] = _measured.get(key) or measure_gb_s(threads, spare_bytes)
    if file and value:
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            partial = file.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps({key: value}))
            partial.replace(file)
    return value
