"""A made-up machine: /proc and /sys trees in a folder, tools' answers, and the stub NVML's files."""

from pathlib import Path

from ctxcert.facts import value_of
from ctxcert.v1.fact_pb2 import FactSource
from ctxcert_agent.hardware.host import HostView
from ctxcert_agent.hardware.inventory import describe_for, describe_host

MIB = 2**20
GIB = 2**30
# Above the kernel's largest pid, so that no real process is taken for one of these.
BACKEND = 5_000_001
OTHER = 5_000_002
# NVML's error codes, as the stub's files spell them.
NOT_SUPPORTED = "!3"
NO_PERMISSION = "!4"
NO_DRIVER = "!9"
NO_LIBRARY = "!12"
LOST = "!15"
MISMATCH = "!18"


def values(facts):
    return {name: value_of(fact) for name, fact in facts.items()}


def source(facts, name):
    return FactSource.Name(facts[name].source).removeprefix("FACT_SOURCE_").lower()


class Machine:
    def __init__(self, root: Path):
        self.root = root
        self.system = "Linux"
        self.tools = {}
        self.gpus = 0
        self.write("proc", cpuinfo="model name\t: Test  CPU 9000\n", meminfo="MemTotal: 125513944 kB\n")
        self.write("sys/devices/system/cpu", online="0-15\n")
        (root / "sys/bus/pci/devices").mkdir(parents=True)
        self.link("proc/self/ns/pid", "pid:[4026531836]")
        self.nvml(0, Init=NO_LIBRARY)

    @property
    def host(self):
        return HostView(self.root, self.system, "6.8.0", lambda *command: self.tools.get(" ".join(command)))

    def write(self, folder, files=(), /, **more):
        for name, text in dict(files, **more).items():
            path = self.root / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_name("partial").write_text(str(text))
            path.with_name("partial").replace(path)  # the monitor's thread may be reading

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).unlink(missing_ok=True)
        (self.root / path).symlink_to(target)

    def enter_container(self):
        self.link("proc/self/ns/pid", "pid:[4026532500]")

    def process(self, pid=BACKEND, nodes=(), fdinfo="", comm="llama-server"):
        """Add a process. With `nodes=None` its descriptors cannot be read, as when another user owns it."""
        self.write(f"proc/{pid}", comm=comm)
        if nodes is not None:
            for number, node in enumerate(["/dev/null", *nodes]):
                self.link(f"proc/{pid}/fd/{number}", node)
                self.write(f"proc/{pid}/fdinfo", {str(number): fdinfo})

    def pci(self, address, pci_id, driver=None, under=(), kind="0x030000", **files):
        folder = "/".join(["sys/devices/pci0000:00", *under, address])
        uevent = (f"DRIVER={driver}\n" if driver else "") + f"PCI_ID={pci_id}\n"
        self.write(folder, {"class": kind, "uevent": uevent}, **files)
        self.link(f"sys/bus/pci/devices/{address}", self.root / folder)
        return folder

    def nvml(self, handle, **answers):
        self.write("nvml", {f"{handle}.{name}": text for name, text in answers.items()})

    def nvidia(self, answers, under=(), **changes):
        """Add a GPU and return its handle."""
        self.gpus += 1
        self.nvml(0, Init=0, Count=self.gpus, DriverVersion="590.48.01", CudaDriverVersion=13010)
        usual = {"Handle": 1, "BusId": f"00000000:{0x2C + self.gpus:02X}:00.0", "Compute": ""}
        self.nvml(self.gpus, **usual | answers | changes)
        self.pci(f"0000:{0x2C + self.gpus:02x}:00.0", "10DE:0000", "nvidia", under)
        return self.gpus

    def describe(self, pids=(BACKEND,), **options):
        return describe_for(pids, host=self.host, **options)

    def accelerators(self, **options):
        return [device.facts for device in describe_host(host=self.host, **options).devices[:-1]]
