"""What the kernel shows of a backend's processes."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ctxcert_agent.hardware.host import Host, read

_DEVICE_NODE = re.compile(r"/dev/(nvidia|nvgpu|nvhost|nvmap|kfd|dri/|dxg|accel|mali|kgsl|tenstorrent|davinci)")
# The kernel gives its first pid namespace this fixed number.
_FIRST_NAMESPACE = "pid:[4026531836]"
# These may own a backend's port while the work is done by a process that they did not start.
_FORWARDERS = re.compile(
    r"docker-proxy|rootless(kit|port)|slirp4netns|pasta.*|sshd?(-session)?|socat|kubectl"
    r"|nginx|haproxy|caddy|envoy"
)


@dataclass(frozen=True)
class Processes:
    pids: frozenset[int]  # with their descendants
    # The accelerator nodes that they hold open, by the path of each descriptor's fdinfo.
    nodes: dict[Path, str]
    nodes_complete: bool  # False when another user owns one of them, or the system has no /proc
    alive: bool
    host_pids: bool  # whether these are the numbers that drivers know them by

    def opened(self, prefix: str) -> set[str]:
        return {node for node in self.nodes.values() if node.startswith(prefix)}


def forwarder(host: Host, pids: Sequence[int]) -> str | None:
    """The name of the proxy or tunnel among these processes, if there is one."""
    names = (read(host.root / f"proc/{pid}/comm") for pid in pids)
    return next((name for name in names if name and _FORWARDERS.fullmatch(name)), None)


def inspect(host: Host, pids: Sequence[int]) -> Processes:
    roots = [pid for pid in pids if pid > 0]
    family = with_descendants(roots)
    if host.system != "Linux":
        return Processes(family, {}, nodes_complete=False, alive=bool(roots), host_pids=True)
    running = [pid for pid in family if (host.root / f"proc/{pid}").exists()]
    tables = [device_nodes(host, pid) for pid in running]
    namespace = None
    with contextlib.suppress(OSError):
        namespace = str((host.root / "proc/self/ns/pid").readlink())
    return Processes(
        family,
        {path: node for table in tables for path, node in (table or {}).items()},
        nodes_complete=bool(tables) and None not in tables,
        alive=bool(running),
        host_pids=namespace == _FIRST_NAMESPACE,
    )


def with_descendants(pids: Sequence[int]) -> frozenset[int]:
    """Ollama and vLLM keep the model in a child, and Ollama starts a new one whenever it reloads."""
    family = set(pids)
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            family.update(child.pid for child in psutil.Process(pid).children(recursive=True))
    return frozenset(family)


def device_nodes(host: Host, pid: int) -> dict[Path, str] | None:
    """None when the process's descriptors may not be read."""
    process = host.root / f"proc/{pid}"
    nodes = {}
    try:
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # closed meanwhile
                if _DEVICE_NODE.match(target := str(descriptor.readlink())):
                    nodes[process / "fdinfo" / descriptor.name] = target
    except OSError:
        return None
    return nodes
