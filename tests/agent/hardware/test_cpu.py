import pytest

from ctxcert_agent.hardware import bandwidth, cpu, dmi
from tests.support.machine import BACKEND, GIB, source, values


def modules(locators, speed=2933, kind="DDR4"):
    return "".join(
        f"E:MEMORY_DEVICE_{slot}_{key}={value}\n"
        for slot, (bank, locator) in enumerate(locators)
        for key, value in {
            "SIZE": 16 * GIB, "DATA_WIDTH": 64, "TYPE": kind, "CONFIGURED_SPEED_MTS": speed,
            "BANK_LOCATOR": bank, "LOCATOR": locator,
        }.items()
    )  # fmt: skip


# An X399 board as u-root/smbios recorded it: eight modules on four channels.
X399 = [(f"P0 CHANNEL {channel}", f"DIMM {n}") for channel in "ABCD" for n in (0, 1)]


def test_a_cpu_host_has_every_required_fact(machine):
    facts = machine.describe([]).facts

    assert values(facts) == {
        "device_kind": "cpu",
        "accelerator_model": "Test CPU 9000 (16 threads)",
        "accelerator_count": 1,
        "memory_bytes": 128513474560,
        "memory_bandwidth_gb_s": 50,
        "interconnect": "host memory",
        "driver_version": "Linux 6.8.0",
    }
    assert source(facts, "memory_bandwidth_gb_s") == "measured"


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/memory.max": 8 * GIB, "a/b/memory.max": "max", "a/b/cpu.max": "250000 100000"}),
        ("0::/", {"memory.max": 8 * GIB, "cpu.max": "max 100000", "cpuset.cpus.effective": "0-1,8"}),
        (
            "4:memory:/a\n2:cpu,cpuacct:/a",
            {
                "memory/a/memory.limit_in_bytes": 8 * GIB,
                "cpu,cpuacct/a/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/a/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_the_backend_s_cgroup_limits_are_the_cell_s(machine, groups, files):
    machine.process()
    machine.write(f"proc/{BACKEND}", cgroup=groups)
    machine.write("sys/fs/cgroup", files)

    found = values(machine.describe().facts)

    assert (found["memory_bytes"], found["accelerator_model"]) == (8 * GIB, "Test CPU 9000 (3 threads)")


def test_bandwidth_counts_channels_and_not_modules(machine):
    machine.write("run/udev/data", {"+dmi:id": modules(X399)})

    facts = machine.describe([]).facts

    assert (values(facts)["memory_bandwidth_gb_s"], values(facts)["memory_bus_bits"]) == (93.9, 256)
    assert source(facts, "memory_bandwidth_gb_s") == "derived"


def test_a_rating_that_the_measurement_beats_is_dropped(machine):
    machine.write("run/udev/data", {"+dmi:id": modules(X399[:2])})

    assert source(machine.describe([]).facts, "memory_bandwidth_gb_s") == "measured"


def test_modules_without_channels_or_of_a_virtual_machine_give_no_rating():
    assert values(dmi.parse_modules(modules([("", "A1"), ("", "B1")]))) == {"memory_type": "DDR4"}
    assert dmi.parse_modules(modules(X399, speed="", kind="RAM")) == {}


def test_py_cpuinfo_names_a_processor_that_the_kernel_does_not(machine, monkeypatch):
    machine.write("proc", cpuinfo="CPU part\t: 0xd0c\n")
    monkeypatch.setattr("cpuinfo.get_cpu_info", lambda: {"brand_raw": "Neoverse-N1"})
    monkeypatch.setattr(cpu, "_name_from_cpuinfo", cpu._name_from_cpuinfo.__wrapped__)

    assert values(machine.describe([]).facts)["accelerator_model"] == "Neoverse-N1 (16 threads)"


def test_bandwidth_is_measured_once_a_boot(machine, monkeypatch, tmp_path):
    def rate(boot, measured):
        machine.write("proc/sys/kernel/random", boot_id=boot)
        monkeypatch.setattr(bandwidth, "_measured", {})  # as in a new process
        monkeypatch.setattr(bandwidth, "measure_gb_s", lambda *_: measured)
        return values(machine.describe([], cache_dir=tmp_path / "cache").facts)["memory_bandwidth_gb_s"]

    assert [rate("a", 10), rate("a", 20), rate("b", 30)] == [10, 10, 30]
    (tmp_path / "cache/memory-bandwidth.json").write_text("[")
    assert rate("b", 40) == 40


def test_no_measurement_is_made_without_memory_to_spare():
    assert bandwidth.measure_gb_s(2, 100 * 2**20) is None
