"""Where a service's files are, and what state it is in. The command line's help imports this, so it stays light."""

import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from ctxcert.errors import ExpectedError

SYSTEM_ROOT = Path("/")


class Service(NamedTuple):
    kind: str  # agent or aggregator
    root: Path = SYSTEM_ROOT

    @property
    def name(self) -> str:
        """The name of its unit, and of its user."""
        return f"ctxcert-{self.kind}"

    @property
    def unit(self) -> Path:
        return self.root / "etc/systemd/system" / f"{self.name}.service"

    @property
    def config(self) -> Path:
        return self.root / "etc/ctxcert" / f"{self.kind}.toml"

    @property
    def state_dir(self) -> Path:
        return self.root / "var/lib" / self.name

    @property
    def is_enabled(self) -> bool:
        return os.path.lexists(self.unit.parent / "multi-user.target.wants" / self.unit.name)

    @property
    def has_systemd(self) -> bool:
        """Whether systemd is running here. It is not in an image that is being built."""
        return self.root == SYSTEM_ROOT and Path("/run/systemd/system").is_dir()

    @property
    def has_user(self) -> bool:
        return self.name in self.user_ids()

    def user_ids(self) -> dict[str, int]:
        """Return the id of each local user, by name."""
        accounts = self.root / "etc/passwd"
        if not accounts.exists():
            return {}
        found = re.findall(r"^([^:\n]+):[^:\n]*:(\d+):", accounts.read_text(errors="replace"), re.MULTILINE)
        return {name: int(number) for name, number in found}

    def running_since(self) -> float | None:
        """Return the Unix time at which its process started, or None if it has none."""
        if not self.has_systemd:
            return None
        shown = run_program("systemctl", "show", "--property=MainPID,ExecMainStartTimestampMonotonic", self.name)
        values = dict(line.split("=", 1) for line in shown.splitlines())
        if values["MainPID"] == "0":
            return None
        age_s = time.monotonic() - int(values["ExecMainStartTimestampMonotonic"]) / 1e6
        return time.time() - age_s

    def start(self, verb: str = "start") -> None:
        """Start or `restart` it, and wait until it is ready."""
        try:
            run_program("systemctl", verb, self.name)
        except ExpectedError:
            raise ExpectedError(f"{self.name} did not start", f"`journalctl -u {self.name}` says why") from None


def run_program(*command: str, stdin: str = "") -> str:
    """Run one of the system's programs, and return what it printed."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ExpectedError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise ExpectedError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout
