"""The memory modules, from the copy of the firmware's table that udev keeps. That copy needs no root."""

import re
from collections import defaultdict

from ctxcert.facts import Facts, known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER
from ctxcert_agent.hardware.host import Host, read


def read_modules(host: Host) -> Facts:
    return parse_modules(read(host.root / "run/udev/data/+dmi:id") or "")


def parse_modules(text: str) -> Facts:
    slots: dict[str, dict[str, str]] = defaultdict(dict)
    for slot, key, value in re.findall(r"MEMORY_DEVICE_(\d+)_(\w+)=(.*)", text):
        slots[slot][key] = value.strip()
    modules = [slot for slot in slots.values() if _number(slot, "SIZE")]
    types = {module.get("TYPE", "") for module in modules}
    if len(types) != 1 or "DDR" not in min(types):  # a virtual machine reports placeholders
        return {}
    facts = known(FACT_SOURCE_DRIVER, memory_type=min(types))
    # Modules on one channel share its bandwidth, and only the free-text locators show the channels.
    channels = {}
    for module in modules:
        locator = f"{module.get('BANK_LOCATOR')} {module.get('LOCATOR')}".lower()
        if "channel" not in locator or not _number(module, "DATA_WIDTH"):
            return facts
        channels[re.sub(r"(dimm|bank)[ _]?\d+", "", locator)] = _number(module, "DATA_WIDTH")
    bits = sum(channels.values())
    speed = min(_number(module, "CONFIGURED_SPEED_MTS") for module in modules)
    bandwidth = round(speed * bits / 8000, 1)
    return facts | known(FACT_SOURCE_DERIVED, memory_bus_bits=bits, memory_bandwidth_gb_s=bandwidth)


def _number(module: dict[str, str], key: str) -> int:
    return int(module[key]) if module.get(key, "").isdecimal() else 0
