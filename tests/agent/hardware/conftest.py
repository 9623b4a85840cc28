import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from ctxcert_agent.hardware import bandwidth
from tests.support.machine import Machine


@pytest.fixture(scope="session")
def stub_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stub NVML library needs Linux and a C compiler (cc)")
    library = tmp_path_factory.mktemp("stub") / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("stub_nvml.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def machine(tmp_path, stub_library, monkeypatch):
    """pynvml is the real one. It keeps its library for good, so each test hands it the stub afresh."""
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(stub_library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setenv("STUB_NVML", str(tmp_path / "nvml"))
    monkeypatch.setattr(bandwidth, "_measured", {})
    monkeypatch.setattr(bandwidth, "measure_gb_s", lambda threads, spare_bytes: 50.0)
    return Machine(tmp_path)
