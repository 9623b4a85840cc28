import json

import pytest

from tests.support import recorded_devices as r
from tests.support.machine import BACKEND, GIB, MIB, source, values

ADDRESS = "0000:0c:00.0"


def fdinfo(vram_kib, gtt_kib=2048, address=ADDRESS):
    return (
        f"drm-driver:\tamdgpu\ndrm-client-id:\t7\ndrm-pdev:\t{address}\ndrm-memory-vram:\t{vram_kib} KiB\n"
        f"drm-resident-vram:\t{vram_kib} KiB\ndrm-memory-gtt:\t{gtt_kib} KiB\n"
    )


def summary(facts):
    names = ("accelerator_model", "memory_type", "memory_bus_bits", "memory_bandwidth_gb_s", "interconnect")
    return tuple(values(facts).get(name) for name in names)


@pytest.mark.parametrize(
    ("pci_id", "files", "expected"),
    [
        ("1002:73BF", r.RX_6900_XT, ("AMD Radeon RX 6900 XT", "GDDR6", 256, 512, "PCIe 4.0 x16")),
        ("1002:73DF", r.RX_6700_XT, ("AMD Radeon RX 6700 XT", "GDDR6", 192, 384, "PCIe 4.0 x16")),
        ("1002:740F", r.MI210, ("AMD Instinct MI210", "HBM2e", 4096, 1638, "PCIe 4.0 x16")),
        (
            "1002:740F",
            r.MI210 | {"xgmi_hive_info/xgmi_hive_id": "1234"},
            ("AMD Instinct MI210", "HBM2e", 4096, 1638, "PCIe 4.0 x16, Infinity Fabric"),
        ),
        (  # another product with the same id and size, on a narrower link than its function shows
            "1002:73DF",
            r.RX_6700_XT | {"revision": "0xc3", "pp_dpm_pcie": "0: 2.5GT/s, x8 *\n1: 16.0GT/s, x8"},
            ("AMD GPU 1002:73df:c3", None, None, None, "PCIe 4.0 x8"),
        ),
    ],
)
def test_amd_cards(machine, pci_id, files, expected):
    machine.pci(ADDRESS, pci_id, "amdgpu", **files)
    machine.write("opt/rocm/.info", version="6.1.2\n")

    (facts,) = machine.accelerators()

    assert summary(facts) == expected
    assert values(facts)["memory_bytes"] == int(files["mem_info_vram_total"])
    assert values(facts)["runtime_version"] == "ROCm 6.1.2"


def test_libdrm_names_a_card_that_the_catalogue_lacks(machine):
    machine.pci(ADDRESS, "1002:73BF", "amdgpu", **r.RX_6900_XT | {"revision": "0xc1"})
    machine.write("usr/share/libdrm", {"amdgpu.ids": "73BF,\tC0,\tOne\n73BF,\tC1,\tAMD Radeon RX 6800 XT\n"})

    assert summary(machine.accelerators()[0])[:2] == ("AMD Radeon RX 6800 XT", None)


def test_an_apu_works_from_mapped_host_memory(machine):
    machine.pci(ADDRESS, "1002:1586", "amdgpu", mem_info_vram_total=512 * MIB, mem_info_gtt_total=100 * GIB)
    machine.process(nodes=["/dev/dri/renderD128"], fdinfo=fdinfo(12, gtt_kib=12 * 2**20))

    facts = machine.describe().facts

    assert summary(facts) == ("Radeon 8060S Graphics", "LPDDR5X unified", 256, 256, "integrated")
    assert values(facts)["memory_bytes"] == 100.5 * GIB


@pytest.mark.parametrize(
    ("text", "kind"),
    [(fdinfo(7 * 2**20), "gpu"), (fdinfo(12), "cpu"), ("pos:\t0\n", None)],
    ids=["loaded", "only listed", "a kernel without statistics"],
)
def test_use_of_an_amd_card_shows_in_the_process_s_descriptors(machine, text, kind):
    machine.pci(ADDRESS, "1002:73BF", "amdgpu", **r.RX_6900_XT)
    machine.process(nodes=["/dev/dri/renderD128"], fdinfo=text)

    assert values(machine.describe().facts).get("device_kind") == kind


def test_another_user_s_rocm_process_shows_in_kfd(machine):
    machine.pci(ADDRESS, "1002:740F", "amdgpu", **r.MI210)
    machine.process(nodes=None)
    assert machine.describe().facts == {}

    machine.write("sys/class/kfd/kfd/topology/nodes/1", gpu_id=4242, properties="location_id 3072\ndomain 0\n")
    machine.write(f"sys/class/kfd/kfd/proc/{BACKEND}", vram_4242=7 * GIB)

    assert values(machine.describe().facts)["accelerator_model"] == "AMD Instinct MI210"


def test_a_card_without_a_driver_blocks_a_cpu_cell_but_not_another_gpu(machine):
    machine.pci(ADDRESS, "1002:73BF")
    machine.process()
    assert machine.describe().facts == {}

    machine.nvidia(r.L40S, Compute=f"{BACKEND} {GIB}")

    assert values(machine.describe().facts)["accelerator_model"] == "NVIDIA L40S"


def test_arc_s_own_link_is_never_believed(machine):
    machine.pci(ADDRESS, "8086:E20B", "xe", **r.ARC_B580)

    (facts,) = machine.accelerators()

    assert summary(facts) == ("Intel(R) Arc(TM) B580 Graphics", "GDDR6", 192, 456, None)
    assert (values(facts)["memory_bytes"], source(facts, "memory_bytes")) == (12 * GIB, "catalogue")


def test_arc_s_link_is_that_of_its_upstream_bridge(machine):
    bridges = ["0000:00:01.1", "0000:0a:00.0", "0000:0b:01.0"]
    links = [("1022:14DB", 32, 16), ("8086:E2FF", 16, 8), ("8086:E2F0", 2.5, 1)]
    for depth, (pci_id, speed, width) in enumerate(links):
        link = {"max_link_speed": f"{speed:.1f} GT/s PCIe", "max_link_width": width}
        machine.pci(bridges[depth], pci_id, under=bridges[:depth], kind="0x060400", **link)
    machine.pci(ADDRESS, "8086:E20B", "xe", under=bridges, **r.ARC_B580)

    assert values(machine.accelerators()[0])["interconnect"] == "PCIe 4.0 x8"


def test_xpu_smi_gives_size_and_link_but_not_its_wrong_bus_width(machine):
    machine.pci(ADDRESS, "8086:E20B", "xe", **r.ARC_B580)
    machine.tools[f"xpu-smi discovery -d {ADDRESS}"] = r.ARC_B580_XPU_SMI

    (facts,) = machine.accelerators()

    assert summary(facts)[2:] == (192, 456, "PCIe 4.0 x8")
    assert values(facts)["memory_bytes"] == 12216 * MIB


def test_an_arc_that_comes_in_two_sizes_has_no_size(machine):
    machine.pci(ADDRESS, "8086:56A0", "i915", **r.ARC_B580)

    assert not {"memory_bytes", "memory_bandwidth_gb_s"} & set(machine.accelerators()[0])


def mac(machine, chip, cores, memory_gb):
    machine.system = "Darwin"
    displays = [{"_name": "kHW_AppleM1Item", "sppci_model": chip, "sppci_cores": cores}] if cores else []
    machine.tools |= {
        "system_profiler SPDisplaysDataType -json": json.dumps({"SPDisplaysDataType": displays}),
        "sysctl -n machdep.cpu.brand_string": chip + "\n",
        "sysctl -n hw.memsize": f"{memory_gb * GIB}\n",
        "sysctl -n kern.osproductversion": "15.3\n",
    }


@pytest.mark.parametrize(
    ("chip", "cores", "memory_gb", "name", "rate"),
    [
        ("Apple A18 Pro", "5", 8, "Apple A18 Pro (5-core GPU)", None),  # as recorded by AlexsJones/llmfit
        ("Apple M4 Max", "32", 36, "Apple M4 Max (32-core GPU)", 410),
        ("Apple M4 Max", "40", 128, "Apple M4 Max (40-core GPU)", 546),
        ("Apple M5 Max", None, 64, "Apple M5 Max", None),
        ("Apple M1", None, 16, "Apple M1", 68),
    ],
)
def test_apple_chips(machine, chip, cores, memory_gb, name, rate):
    mac(machine, chip, cores, memory_gb)

    found = values(machine.accelerators()[0])

    assert (found["accelerator_model"], found.get("memory_bandwidth_gb_s")) == (name, rate)
    assert (found["memory_bytes"], found["driver_version"]) == (memory_gb * GIB, "macOS 15.3")


def test_a_mac_s_gpu_is_named_only_for_a_process_that_has_opened_it(machine):
    mac(machine, "Apple M1", "8", 16)
    assert machine.describe().facts == {}

    machine.tools[f"lsof -nP -Fn -p {BACKEND}"] = "n/System/Library/Extensions/AGXMetalG13G.bundle/x\n"

    assert values(machine.describe().facts)["device_kind"] == "gpu"
