"""What processes hold and do on AMD and Intel GPUs, from the kernel's per-client statistics.

The format is in the kernel's Documentation/gpu/drm-usage-stats.rst.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from ctxcert_agent.hardware.host import Host, read, read_int
from ctxcert_agent.hardware.processes import Processes

_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}

Client = dict[str, str]


def read_clients(nodes: dict[Path, str]) -> list[Client]:
    """Descriptors that were duplicated or inherited are one client. A driver may give an empty one."""
    found = {}
    for fdinfo, node in nodes.items():
        if node.startswith("/dev/dri/"):
            client = dict(re.findall(r"^drm-([\w-]+):\s*(.*)$", read(fdinfo) or "", re.MULTILINE))
            found[client.get("pdev"), client.get("client-id", fdinfo)] = client
    return list(found.values())


def resident_bytes(client: Client, *, unified: bool) -> int | None:
    """On a discrete card only its own memory counts: what spilled to the host is not on the device."""
    regions = {}
    for key, value in client.items():
        region = re.fullmatch(r"(?:resident|memory)-([a-z]+\d*)", key)
        size = re.fullmatch(r"(\d+) ?([KMG]iB|)", value.strip())
        if region and size:
            regions[region[1]] = int(size[1]) * _UNITS[size[2]]
    if not regions:
        return None
    return sum(size for name, size in regions.items() if unified or name.startswith(("vram", "local")))


def engine_ns(clients: Iterable[Client], address: str) -> dict[str, int]:
    """Each client's time on the engines that a model competes for; video engines are not among them."""
    found = {}
    for client in clients:
        texts = (client.get(f"engine-{engine}", "") for engine in ("gfx", "render", "compute"))
        times = [int(match[0]) for text in texts if (match := re.match(r"\d+", text))]
        if times and client.get("pdev") == address and "client-id" in client:
            found[client["client-id"]] = sum(times)
    return found


def held_bytes(host: Host, address: str, backend: Processes, *, unified: bool) -> int | None:
    """None when it cannot be told."""
    clients = read_clients(backend.nodes)
    sizes = [resident_bytes(client, unified=unified) for client in clients if client.get("pdev") == address]
    through_rocm = _rocm_bytes(host, address, backend)
    # Kernels differ on whether ROCm's allocations show in both places.
    held = max(sum(filter(None, sizes)), through_rocm or 0)
    accounted_for = (
        backend.nodes_complete
        and None not in sizes
        and all("pdev" in client for client in clients)
        and (through_rocm is not None or not backend.opened("/dev/kfd"))
    )
    return held if held or accounted_for else None


def _rocm_bytes(host: Host, address: str, backend: Processes) -> int | None:
    """These files are open to every user, but are named by the host's pids."""
    kfd = host.root / "sys/class/kfd/kfd"
    if not backend.host_pids:
        return None
    domain, bus, slot, function = (int(part, 16) for part in re.split(r"[:.]", address))
    for node in kfd.glob("topology/nodes/*"):
        properties = dict(re.findall(r"(\w+) (\d+)", read(node / "properties") or ""))
        location = int(properties.get("domain", 0)), int(properties.get("location_id", -1))
        if location == (domain, bus << 8 | slot << 3 | function):
            sizes = [read_int(kfd / f"proc/{pid}/vram_{read(node / 'gpu_id')}") for pid in backend.pids]
            return sum(filter(None, sizes)) if any(size is not None for size in sizes) else None
    return None
