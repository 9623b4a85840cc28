"""A device reader is one module and one row in the table."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from ctxcert.facts import known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DRIVER
from ctxcert.v1.hardware_pb2 import DeviceState
from ctxcert_agent.hardware.readers import READERS, DeviceReader, load_module
from ctxcert_agent.hardware.readings import Monitor
from ctxcert_agent.hardware.survey import Accelerator, Survey
from ctxcert_agent.hardware.watch import OpenWatches, TurnReading
from tests.support.machine import BACKEND, GIB, values

ADDRESS = "0000:41:00.0"


def survey(host, on_bus, backend, catalogue):
    found = Survey()
    for function in on_bus:
        facts = known(FACT_SOURCE_DRIVER, id=function.address, device_kind="gpu", driver="acme", accelerator_model="A1")
        found.accelerators.append(Accelerator(facts, used=bool(backend.opened("/dev/acme"))))
    return found


class Watch:
    def begin(self):
        pass

    def poll(self):
        pass

    def end(self, backend):
        return TurnReading(DeviceState(id=ADDRESS, uncorrectable_errors=1), GIB)


@pytest.fixture
def with_new_reader(monkeypatch):
    module = SimpleNamespace(survey=survey, open_watches=lambda host, devices, stack: OpenWatches([Watch()]))
    monkeypatch.setitem(sys.modules, "ctxcert_agent.hardware.acme", module)
    READERS.append(DeviceReader(survey_module="acme", watch_module="acme", drivers=("acme",), device_nodes=("acme",)))
    yield
    READERS.pop()


@pytest.fixture
def card(machine):
    machine.pci(ADDRESS, "ABCD:0001", "acme", kind="0x120000")
    machine.process(nodes=["/dev/acme0"])


def test_without_its_reader_a_device_is_reported_as_unreadable(machine, card):
    assert "ctxcert cannot read its driver, acme" in machine.describe().notes[0]


def test_a_new_reader_names_its_device_and_reads_it_during_a_turn(machine, card, with_new_reader):
    report = machine.describe()
    with Monitor([BACKEND], report.devices, host=machine.host) as monitor:
        monitor.begin()
        reading = monitor.end()

    assert values(report.facts) == {"device_kind": "gpu", "accelerator_model": "A1", "accelerator_count": 1}
    assert report.notes == []
    assert reading.backend_memory_bytes == GIB
    assert list(reading.devices) == [DeviceState(id=ADDRESS, uncorrectable_errors=1)]


@pytest.mark.parametrize("reader", READERS, ids=lambda reader: reader.survey_module)
def test_every_module_in_the_table_exists(reader):
    """The monitor hides errors, so a misspelt name would only leave the readings absent."""
    assert callable(load_module(reader.survey_module).survey)
    assert reader.watch_module is None or callable(load_module(reader.watch_module).open_watches)


def test_no_watch_loads_the_catalogues_parser_into_a_worker():
    """import-linter cannot follow the table's names, so its rule for the worker is held here."""
    imports = "".join(f"load_module({reader.watch_module!r}); " for reader in READERS if reader.watch_module)
    code = f"import sys; from ctxcert_agent.hardware.readers import load_module; {imports}print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"grpc", "pydantic"} & set(loaded)
