"""Readings of real devices, copied from tool output that these projects published.

NVIDIA: influxdata/telegraf, NVIDIA/k8s-test-infra, utkuozdemir/nvidia_gpu_exporter, leptonai/gpud,
thamada/nvidia-smi, Jesse3692/MultiLanguageLearning and ggml-org/llama.cpp. nvidia-smi prints neither the bus
width nor what is at the far end of an NVLink: widths are the published ones, and the far ends are assumed.
AMD and Intel: ilya-zlobintsev/LACT, ROCm/device-metrics-exporter, influxdata/telegraf and intel/xpumanager.
"""

from tests.support.machine import NOT_SUPPORTED


def card(name, memory_mib, clock_mhz, bits, generation=4, width=16, **more):
    return {
        "Name": name,
        "MemoryInfo": f"{memory_mib} 0",
        "MaxMemoryClock": clock_mhz,
        "MemoryBusWidth": bits,
        "MaxPcieLinkGeneration": generation,
        "GpuMaxPcieLinkGeneration": generation,
        "CurrPcieLinkGeneration": generation,
        "MaxPcieLinkWidth": width,
        "CurrPcieLinkWidth": width,
        "UtilizationRates": 0,
    } | more


def nvlinks(count, far_end):
    return {"NvLinkState": "1 " * count, "NvLinkRemoteDeviceType": f"{far_end} " * count}


RTX_3060 = card("NVIDIA GeForce RTX 3060", 12288, 7501, 192, CurrPcieLinkGeneration=1)
RTX_3080 = card("NVIDIA GeForce RTX 3080", 10240, 9501, 320, UtilizationRates=65, MemoryInfo="10240 9184")
RTX_4060_TI = card("NVIDIA GeForce RTX 4060 Ti", 16380, 9001, 128, width=8)
RTX_4070_LAPTOP = card("NVIDIA GeForce RTX 4070 Laptop GPU", 8188, 8001, 128, width=8)
L40S = card("NVIDIA L40S", 46068, 9001, 384, CurrPcieLinkWidth=8, VirtualizationMode=1)
A100 = card("NVIDIA A100-SXM4-80GB", 81920, 1593, 5120, **nvlinks(12, 2))
H100 = card("NVIDIA H100 80GB HBM3", 81559, 2619, 5120, 5, **nvlinks(18, 255))
H200 = card("NVIDIA H200", 143771, 3201, 6016, 5)
GB200 = card("NVIDIA GB200", 189471, 3996, 7936, 5, GpuMaxPcieLinkGeneration=6, C2cModeInfoV=1, **nvlinks(18, 2))
GB10 = card("NVIDIA GB10", 0, 8533, 256, 1, 1, MemoryInfo=NOT_SUPPORTED)

# Profile, GPU instance and MiB.
H200_INSTANCES = [
    ("1c.3g.71gb", 2, 71424),
    ("2c.3g.71gb", 2, 71424),
    ("2g.35gb", 3, 33280),
    ("1g.18gb", 9, 16384),
    ("1g.18gb", 10, 16384),
]
A100_INSTANCES = [("1g.20gb", instance, 19968) for instance in (3, 4, 5, 6)]

RX_6900_XT = {
    "revision": "0xc0\n",
    "product_name": "\n",
    "max_link_speed": "16.0 GT/s PCIe\n",
    "max_link_width": "16\n",
    "mem_info_vram_total": "17163091968\n",
    "mem_info_vram_used": "668274688\n",
    "mem_info_vram_vendor": "samsung\n",
    "mem_info_gtt_total": "16786171904\n",
    "pp_dpm_pcie": "0: 2.5GT/s, x1 310Mhz \n1: 16.0GT/s, x16 619Mhz *\n",
}
# These two were recorded with rocm-smi and amd-smi; here their figures stand in the kernel's files.
RX_6700_XT = RX_6900_XT | {"revision": "0xc1\n", "mem_info_vram_total": "12868124672\n"}
MI210 = RX_6900_XT | {"revision": "0x02\n", "mem_info_vram_total": 65520 * 2**20, "pp_dpm_pcie": ""}
ARC_B580 = {"revision": "0x00\n", "max_link_speed": "2.5 GT/s PCIe\n", "max_link_width": "1\n"}
ARC_B580_XPU_SMI = """
|  | PCIe Generation: 4                 |
|  | PCIe Max Link Width: 8             |
|  | Memory Physical Size: 12216.00 MiB |
|  | Memory Bus Width: 384              |
"""
