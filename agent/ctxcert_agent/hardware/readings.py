"""The state of a cell's devices during a turn."""

import contextlib
from collections.abc import Sequence
from typing import Self

import psutil

from ctxcert.v1.hardware_pb2 import Device, DeviceReading


class Monitor:
    def __init__(self, pids: Sequence[int], devices: Sequence[Device]) -> None:
        self._pids = pids

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def begin(self) -> None:
        pass

    def end(self) -> DeviceReading:
        with contextlib.suppress(psutil.Error):
            resident = sum(psutil.Process(pid).memory_info().rss for pid in self._pids)
            return DeviceReading(backend_memory_bytes=resident or None)
        return DeviceReading()
