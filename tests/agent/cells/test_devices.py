"""The devices of a backend that loads its models on demand."""

from pathlib import Path

from ctxcert.facts import known, text_of
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DRIVER
from ctxcert.v1.hardware_pb2 import Device
from ctxcert_agent.backends.base import Description
from ctxcert_agent.cells import devices
from ctxcert_agent.hardware.inventory import HostReport
from ctxcert_agent.processes.local import LocalProcess
from ctxcert_agent.target import Target


def process(command, environment=None):
    return LocalProcess([1], "1@0", command.split(), environment, Path("/"))


def test_an_idle_backend_on_a_gpu_host_keeps_the_devices_that_it_was_seen_on(tmp_path, monkeypatch):
    cpu = known(FACT_SOURCE_DRIVER, device_kind="cpu")
    now = {}

    def kind(loaded, driver="1"):
        gpu = known(FACT_SOURCE_DRIVER, device_kind="gpu", driver_version=driver)
        now["used"] = gpu if loaded else cpu
        monkeypatch.setattr(
            devices, "describe_host", lambda **_: HostReport({}, [Device(facts=gpu), Device(facts=cpu)], [])
        )
        description = Description({}, process=process("ollama serve"), loaded=loaded)
        return text_of(devices.host_report(description, Target("http://127.0.0.1:1"), tmp_path).facts, "device_kind")

    monkeypatch.setattr(devices, "describe_for", lambda *_, **__: HostReport(now["used"], [], []))

    assert [kind(False), kind(True), kind(False), kind(False, driver="2")] == [None, "gpu", "gpu", None]
