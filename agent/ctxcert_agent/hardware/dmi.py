"""The memory modules, from the copy of the firmware's table that udev keeps. That copy needs no root."""

import re
from collections import defaultdict

from ctxcert.facts import Facts, known
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED, FACT_SOURCE_DRIVER
from ctxcert_agent.hardware.host import HostView, read


def read_modules(host: HostView) -> Facts:
    return parse_modules(read(host.root / "run/udev/data/+dmi:id") or "")


def parse_modules(text: str) -> Facts:
    """Return the memory's type, and its bus width and rated bandwidth if the channels can be told apart."""
    slots: dict[str, dict[str, str]] = defaultdict(dict)
    for slot, key, value in re.findall(r"MEMORY_DEVICE_(\d+)_(\w+)=(.*)", text):
        slots[slot][key] = value.strip()
    modules = [slot for slot in slots.values() if _number(slot, "SIZE")]
    types = {module.get("TYPE", "") for module in modules}
    if len(types) != 1:
        return {}
    [memory_type] = types
    if "DDR" not in memory_type:  # a virtual machine reports placeholders
        return {}
    facts = known(FACT_SOURCE_DRIVER, memory_type=memory_type)
    if bus_bits := _bus_bits(modules):
        speed_mts = min(_number(module, "CONFIGURED_SPEED_MTS") for module in modules)
        gb_s = round(speed_mts * bus_bits / 8000, 1)
        facts |= known(FACT_SOURCE_DERIVED, memory_bus_bits=bus_bits, memory_bandwidth_gb_s=gb_s)
    return facts


def _bus_bits(modules: list[dict[str, str]]) -> int | None:
    """Return the width of all channels together.

    Modules on one channel share its bandwidth, and only the free-text locators show which channel a module is on.
    """
    bits_by_channel = {}
    for module in modules:
        locator = f"{module.get('BANK_LOCATOR')} {module.get('LOCATOR')}".lower()
        bits = _number(module, "DATA_WIDTH")
        if "channel" not in locator or not bits:
            return None
        channel = re.sub(r"(dimm|bank)[ _]?\d+", "", locator)
        bits_by_channel[channel] = bits
    return sum(bits_by_channel.values())


def _number(module: dict[str, str], key: str) -> int:
    return int(module[key]) if module.get(key, "").isdecimal() else 0
