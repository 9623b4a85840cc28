"""The real pynvml against the stub library."""

import pytest

from tests.support import recorded_devices as r
from tests.support.machine import GIB, LOST, MIB, NO_PERMISSION, NOT_SUPPORTED, source, values

CARDS = [
    (r.RTX_3060, 360, "GDDR6", "PCIe 4.0 x16"),
    (r.RTX_3080, 760, "GDDR6X", "PCIe 4.0 x16"),
    (r.RTX_4060_TI, 288, "GDDR6", "PCIe 4.0 x8"),
    (r.RTX_4070_LAPTOP, 256, "GDDR6", "PCIe 4.0 x8"),
    (r.L40S, 864, "GDDR6", "PCIe 4.0 x16"),
    (r.A100, 2039, "HBM2e", "PCIe 4.0 x16, NVSwitch (12 links)"),
    (r.H100, 3350, "HBM3", "PCIe 5.0 x16, NVLink (18 links)"),
    (r.H200, 4800, "HBM3e", "PCIe 5.0 x16"),
    (r.GB200, 8000, "HBM3e", "PCIe 5.0 x16, NVLink-C2C, NVSwitch (18 links)"),
    (r.GB10, 273, "LPDDR5X unified", "integrated"),
    # Published clocks and widths, with nominal sizes.
    (r.card("NVIDIA A40", 46068, 7251, 384), 696, "GDDR6", "PCIe 4.0 x16"),
    (r.card("NVIDIA GeForce RTX 3090", 24576, 9751, 384), 936, "GDDR6X", "PCIe 4.0 x16"),
    (r.card("NVIDIA GeForce RTX 4090", 24576, 10501, 384), 1008, "GDDR6X", "PCIe 4.0 x16"),
    (r.card("NVIDIA GeForce RTX 5090", 32768, 14001, 512, 5), 1792, "GDDR7", "PCIe 5.0 x16"),
    (r.card("NVIDIA H100 NVL", 96256, 2619, 6144, 5), 3938, "HBM3", "PCIe 5.0 x16"),
    (r.card("NVIDIA B200", 184320, 3996, 7680, 5), 7700, "HBM3e", "PCIe 5.0 x16"),
]


@pytest.mark.parametrize("gives_width", [True, False])
@pytest.mark.parametrize(("card", "published", "memory", "link"), CARDS, ids=[c[0]["Name"] for c in CARDS])
def test_bandwidth_is_within_5_percent_of_the_published(machine, card, published, memory, link, gives_width):
    machine.nvidia(card, **({} if gives_width else {"MemoryBusWidth": NOT_SUPPORTED}))

    (facts,) = machine.accelerators()

    found = values(facts)
    assert found["memory_bandwidth_gb_s"] == pytest.approx(published, rel=0.05)
    assert (found["accelerator_model"], found["memory_type"], found["interconnect"]) == (
        card["Name"],
        memory,
        link,
    )
    assert (found["driver_version"], found["runtime_version"]) == ("590.48.01", "CUDA 13.1")
    derived = gives_width and card is not r.GB10
    assert source(facts, "memory_bandwidth_gb_s") == ("derived" if derived else "catalogue")


def test_unified_memory_is_sized_from_the_system_and_has_no_pcie_link(machine):
    machine.nvidia(r.GB10)

    (facts,) = machine.accelerators()

    assert facts["memory_bytes"].number == pytest.approx(125513944 * 1024, abs=64 * MIB)
    assert "pcie_generation" not in facts


@pytest.mark.parametrize("card", [r.RTX_3060, r.L40S])
def test_the_same_memory_error_on_a_discrete_card_is_unknown(machine, card):
    machine.nvidia(card, MemoryInfo=NOT_SUPPORTED)

    (facts,) = machine.accelerators()

    assert "memory_bytes" not in facts
    assert values(facts)["interconnect"] == "PCIe 4.0 x16"


def test_a_small_orin_does_not_get_the_big_one_s_bandwidth(machine):
    machine.write("proc", meminfo="MemTotal: 7800000 kB")
    machine.nvidia(r.GB10, Name="Orin (nvgpu)")

    (facts,) = machine.accelerators()

    assert facts["memory_bytes"].number < 8 * GIB
    assert "memory_bandwidth_gb_s" not in facts


def test_a_modified_card_matches_no_catalogue_entry(machine):
    machine.nvidia(r.card("NVIDIA GeForce RTX 4090", 49140, 10501, 384))

    (facts,) = machine.accelerators()

    assert "memory_type" not in facts
    assert values(facts)["memory_bandwidth_gb_s"] == pytest.approx(1008, abs=1)


@pytest.mark.parametrize(("clock", "memory"), [(10501, "GDDR6X"), (10001, "GDDR6"), (NOT_SUPPORTED, None)])
def test_only_the_clock_tells_two_4070s_apart(machine, clock, memory):
    machine.nvidia(r.card("NVIDIA GeForce RTX 4070", 12282, clock, 192))

    assert values(machine.accelerators()[0]).get("memory_type") == memory


def test_a_vgpu_does_not_get_its_parent_s_bandwidth(machine):
    machine.nvidia(r.card("NVIDIA A10-4Q", 4096, NOT_SUPPORTED, 384, VirtualizationMode=2))

    found = values(machine.accelerators()[0])

    assert (found["memory_bytes"], found["interconnect"]) == (4 * GIB, "vGPU")
    assert "memory_bandwidth_gb_s" not in found


def add_mig(machine, card, instances, **changes):
    handles = range(100, 100 + len(instances))
    listed = " ".join(map(str, handles))
    machine.nvidia(card, MigMode=1, MaxMigDeviceCount=7, MigHandles=listed, Compute=NO_PERMISSION, **changes)
    for handle, (profile, instance, mib) in zip(handles, instances, strict=True):
        name = f"{card['Name']} MIG {profile}"
        machine.nvml(handle, Name=name, GpuInstanceId=instance, MemoryInfo=f"{mib} 0", Compute="")


@pytest.mark.parametrize("parent", [{}, {"MemoryInfo": NO_PERMISSION}])
@pytest.mark.parametrize(
    ("card", "instances", "rates"),
    [(r.H200, r.H200_INSTANCES, [2407, 2407, 1204, 602, 602]), (r.A100, r.A100_INSTANCES, [510] * 4)],
)
def test_mig_instances_get_their_share(machine, card, instances, rates, parent):
    add_mig(machine, card, instances, **parent)

    found = [values(facts) for facts in machine.accelerators()]

    assert [facts["memory_bytes"] for facts in found] == [mib * MIB for *_, mib in instances]
    assert [facts["memory_bandwidth_gb_s"] for facts in found] == pytest.approx(rates, abs=1)


def test_two_compute_instances_do_not_double_their_memory(machine):
    add_mig(machine, r.H200, r.H200_INSTANCES)
    machine.process(nodes=["/dev/nvidia0"])
    for handle in (100, 101):
        machine.nvml(handle, Compute=f"5000001 {8 * GIB}")

    found = values(machine.describe().facts)

    assert (found["accelerator_count"], found["memory_bytes"]) == (1, 71424 * MIB)


@pytest.mark.parametrize("field", [*r.H100, "BusId", "Compute"])
def test_one_unreadable_field_hides_no_other(machine, field):
    machine.nvidia(r.H100, **{field: "!999"})

    (facts,) = machine.accelerators()

    needs = {"accelerator_model": "Name", "memory_bytes": "MemoryInfo"}
    expected = {"memory_bandwidth_gb_s", "interconnect", "driver_version"}
    assert expected | {fact for fact, call in needs.items() if call != field} <= set(facts)


@pytest.mark.parametrize("error", [LOST, NO_PERMISSION])
def test_one_unreadable_gpu_hides_no_other(machine, error):
    machine.nvidia(r.H100, error=error)
    machine.nvidia(r.L40S)

    assert [values(facts)["accelerator_model"] for facts in machine.accelerators()] == ["NVIDIA L40S"]


def test_a_narrow_slot_is_part_of_the_interconnect(machine):
    slot = {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": "4"}
    machine.pci("0000:00:01.1", "1022:1483", kind="0x060400", **slot)
    machine.nvidia(r.RTX_4060_TI, under=["0000:00:01.1"], CurrPcieLinkWidth=4)
    machine.nvidia(r.RTX_4060_TI)

    links = [values(facts)["interconnect"] for facts in machine.accelerators()]

    assert links == ["PCIe 4.0 x4", "PCIe 4.0 x8"]


@pytest.mark.parametrize(("bridge", "files"), [("1022:14EF", {"removable": "removable"}), ("8086:15EF", {})])
def test_an_egpu_is_known_by_the_firmware_s_mark_or_by_its_bridge(machine, bridge, files):
    machine.pci("0000:00:07.0", bridge, kind="0x060400", **files)
    machine.nvidia(r.RTX_3080, under=["0000:00:07.0"])

    assert values(machine.accelerators()[0])["interconnect"] == "Thunderbolt/USB4 eGPU"
