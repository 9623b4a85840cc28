"""The host's devices, and the hardware facts of a cell: those of the devices that its backend uses."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxcert.facts import FACTS, Facts, known, text_of
from ctxcert.v1.fact_pb2 import FACT_SOURCE_DERIVED
from ctxcert.v1.hardware_pb2 import Device
from ctxcert_agent.hardware import apple, catalogue, cpu, drm, drm_clients, nvidia, pci, processes
from ctxcert_agent.hardware.host import Host
from ctxcert_agent.hardware.processes import Processes
from ctxcert_agent.hardware.survey import Accelerator, Survey

# A runtime leaves a context of up to about this size on every device that it can see.
_IDLE_CONTEXT_BYTES = 640 * 2**20
_OFF_BUS_NODES = ("dxg", "kfd", "nvidia[0-9]*", "nvhost-gpu", "dri/renderD*", "accel/accel*")
_DECLARE = "or declare the hardware facts with --fact."


@dataclass(frozen=True)
class HostReport:
    facts: Facts
    devices: list[Device]
    notes: list[str]


def describe_for(
    pids: Sequence[int],
    *,
    catalogue_file: Path | None = None,
    cache_dir: Path | None = None,
    host: Host | None = None,
) -> HostReport:
    """The devices that these processes or their descendants use. Ask while the model is loaded."""
    host = host or Host()
    if proxy := processes.forwarder(host, pids):
        note = f"The backend is behind {proxy}, and may be on any host. Reach it directly, {_DECLARE}"
        return HostReport({}, [], [note])
    backend = processes.inspect(host, pids)
    found = _survey(host, backend, catalogue_file)
    used = _without_idle_contexts([accelerator for accelerator in found.accelerators if accelerator.used])
    if doubt := _doubt(found, used, backend):
        return HostReport({}, [], [*found.problems, doubt])
    notes = list(found.problems)
    if unused := [accelerator.facts for accelerator in found.accelerators if accelerator not in used]:
        names = _count_names([text_of(facts, "accelerator_model") or "a GPU" for facts in unused])
        notes.append(f"This host also has {names}, which the backend does not use.")
    return report([a.facts for a in used] or [cpu.describe(host, pids, cache_dir)], notes)


def describe_host(
    *, catalogue_file: Path | None = None, cache_dir: Path | None = None, host: Host | None = None
) -> HostReport:
    """Every device, the processor last. The facts are of those that a backend would most likely take."""
    host = host or Host()
    found = _survey(host, processes.inspect(host, ()), catalogue_file)
    accelerators = [accelerator.facts for accelerator in found.accelerators]
    processor = cpu.describe(host, (), cache_dir)
    likely = _likely(accelerators) or ([] if found.broken else [processor])
    devices = [Device(facts=facts) for facts in (*accelerators, processor)]
    return HostReport(report(likely, []).facts, devices, found.problems)


def report(devices: Sequence[Facts], notes: list[str]) -> HostReport:
    """The facts of a cell on these devices. A figure is the smallest device's, and known only if all are."""
    pools = {text_of(facts, "memory_pool") or index: facts for index, facts in enumerate(devices)}
    facts = known(FACT_SOURCE_DERIVED, accelerator_count=len(pools))
    for name in FACTS:
        if not devices or not all(name in device for device in devices):
            continue
        values = [device[name] for device in devices]
        texts = sorted({value.text for value in values})
        if len(texts) == 1:
            facts[name] = min(values, key=lambda value: value.number)
        elif name == "accelerator_model":
            facts |= known(FACT_SOURCE_DERIVED, accelerator_model=_count_names([v.text for v in values]))
        else:
            facts |= known(FACT_SOURCE_DERIVED, **{name: " + ".join(texts)})
    return HostReport(facts, [Device(facts=device) for device in pools.values()], notes)


def _survey(host: Host, backend: Processes, catalogue_file: Path | None) -> Survey:
    entries = catalogue.load(catalogue_file)
    if host.system == "Darwin":
        return apple.survey(host, backend, entries)
    bus = pci.accelerators(host)
    first = nvidia.survey(host, [f for f in bus or () if f.vendor == pci.NVIDIA], backend, entries)
    rest = drm.survey(host, [f for f in bus or () if f.vendor != pci.NVIDIA], backend, entries)
    found = Survey(
        first.accelerators + rest.accelerators,
        first.problems + rest.problems,
        first.incomplete or rest.incomplete,
        first.broken or rest.broken,
    )
    if not found.accelerators and not found.problems:
        # WSL, Arm boards and sandboxes have accelerators that are on no PCI bus that we can see.
        nodes = [node for name in _OFF_BUS_NODES for node in host.root.glob(f"dev/{name}")]
        if host.system != "Linux":
            found.problems.append(f"On {host.system}, only NVIDIA GPUs can be read.")
        elif nodes:
            found.problems.append(f"The accelerator behind /{nodes[0].relative_to(host.root)} is unreadable.")
    return found


def _doubt(found: Survey, used: list[Accelerator], backend: Processes) -> str | None:
    """Why the devices in use cannot be named. The processor is an answer only on evidence."""
    if found.incomplete or (found.broken and not used):
        return f"The backend's devices cannot be named while a GPU is unreadable; mend that, {_DECLARE}"
    if used:
        drivers = {text_of(accelerator.facts, "driver") for accelerator in used}
        if any(a.used is None and text_of(a.facts, "driver") in drivers for a in found.accelerators):
            return f"The driver does not show who uses some of the GPUs; check access to them, {_DECLARE}"
        return None
    if _unexplained_nodes(backend):
        return (
            "The backend has an accelerator open, but no driver lists it as a user. Load the model first; "
            f"in a container, share the host's pid namespace; {_DECLARE}"
        )
    if not found.accelerators and not found.problems:
        return None
    if not backend.alive:
        return (
            "This host has an accelerator, and the backend's process was not found. Run ctxcert beside the "
            f"backend, as its user and with its processes in view, {_DECLARE}"
        )
    if any(a.used is None for a in found.accelerators) or (found.problems and not backend.nodes_complete):
        return (
            "It cannot be told whether the backend uses this host's accelerator. Run ctxcert as the "
            f"backend's user, {_DECLARE}"
        )
    return None


def _unexplained_nodes(backend: Processes) -> bool:
    """A DRM node is explained when its driver keeps statistics, which have then shown it to be idle."""
    return any(not node.startswith("/dev/dri/") for node in backend.nodes.values()) or any(
        client.get("driver") not in drm.DRIVERS for client in drm_clients.read_clients(backend.nodes)
    )


def _without_idle_contexts(used: list[Accelerator]) -> list[Accelerator]:
    most = max((accelerator.held_bytes or 0 for accelerator in used), default=0)
    return [a for a in used if a.held_bytes is None or a.held_bytes >= min(_IDLE_CONTEXT_BYTES, most / 4)]


def _likely(accelerators: list[Facts]) -> list[Facts]:
    """The largest discrete device and all that are like it. A process gets only one MIG instance."""
    discrete = [facts for facts in accelerators if text_of(facts, "interconnect") != "integrated"]
    candidates = discrete or [facts for facts in accelerators if "memory_bandwidth_gb_s" in facts]
    if not candidates:  # an integrated GPU that no catalogue knows is no better than the processor
        return [facts for facts in accelerators if text_of(facts, "driver") not in drm.DRIVERS]
    best = max(candidates, key=lambda facts: facts["memory_bytes"].number if "memory_bytes" in facts else 0)
    if "virtual" in best:
        return [best]
    return [facts for facts in candidates if facts.get("accelerator_model") == best.get("accelerator_model")]


def _count_names(names: list[str]) -> str:
    return " + ".join(f"{n} x {name}" if n > 1 else name for name, n in sorted(Counter(names).items()))
