"""The run that the aggregator has not yet acknowledged in full: on disk before it is sent, and kept until then.

No other run starts meanwhile, so the spool holds one run at most, and cannot grow while the aggregator is away.
"""

import contextlib
import json
import shutil
from pathlib import Path

import structlog
from google.protobuf.message import DecodeError

from ctxcert.system.state import write_durably
from ctxcert.text.units import format_bytes
from ctxcert.v1.agent_service_pb2 import AgentMessage

log = structlog.get_logger()

_RUN_FILE = "run.json"  # without it, the other files are ignored
_RESERVE_BYTES = 8 * 2**20  # far more than the longest run writes


class Spool:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "spool"
        self.run_id = ""  # empty when the spool is
        self.cell_id = ""
        self.messages: list[AgentMessage] = []  # its samples in order, and then its end
        self.is_damaged = False  # what was found on disk is not all that was written
        self._is_on_disk = True
        self._load()

    @property
    def has_ended(self) -> bool:
        return bool(self.messages) and self.messages[-1].HasField("run_end")

    @property
    def samples(self) -> int:
        """The number of samples."""
        if self.has_ended:
            return len(self.messages) - 1
        return len(self.messages)

    def blocked_reason(self) -> str:
        """Return why the spool cannot take a run. Empty if it can."""
        try:
            free = shutil.disk_usage(self._folder.parent).free
        except OSError as error:
            return f"the spool cannot be used: {error.strerror}"
        if free < _RESERVE_BYTES:
            return f"the spool is full: {self._folder.parent} needs {format_bytes(_RESERVE_BYTES)} free"
        return ""

    def begin(self, run_id: str, cell_id: str) -> bool:
        """Start a run. Return whether that was written to the disk."""
        self.run_id = run_id
        self.cell_id = cell_id
        self._is_on_disk = True
        shutil.rmtree(self._folder, ignore_errors=True)
        return self._write(_RUN_FILE, json.dumps({"run_id": run_id, "cell_id": cell_id}).encode())

    def add(self, message: AgentMessage) -> bool:
        """Add a sample or the run's end. Return whether it was written to the disk.

        It is kept and sent even if the disk is full, since a sample that is left out could be a miss.
        """
        written = self._write(f"{len(self.messages):06}.pb", message.SerializeToString())
        self.messages.append(message)
        return written

    def clear(self, *, refused: bool) -> None:
        """Empty the spool. The last refused run is moved to another folder, for the operator to look at."""
        with contextlib.suppress(OSError):
            if refused:
                aside = self._folder.with_name("refused")
                shutil.rmtree(aside, ignore_errors=True)
                self._folder.rename(aside)
            (self._folder / _RUN_FILE).unlink()  # first, so that a crash leaves no run with samples missing
        shutil.rmtree(self._folder, ignore_errors=True)
        self.run_id = ""
        self.cell_id = ""
        self.messages = []
        self.is_damaged = False

    def _write(self, name: str, data: bytes) -> bool:
        """Write one file, and return whether that worked. After one failure, nothing more of the run is written."""
        if not self._is_on_disk:
            return False
        try:
            self._folder.mkdir(exist_ok=True)
            write_durably(self._folder / name, data)
        except OSError as error:
            log.error("cannot write to the spool", folder=str(self._folder), error=error.strerror)
            self._is_on_disk = False
            # After a crash, what is left must not be taken for the whole run.
            with contextlib.suppress(OSError):
                (self._folder / _RUN_FILE).unlink()
        return self._is_on_disk

    def _load(self) -> None:
        """Read the run that the last process left, up to the first damaged or missing message."""
        try:
            run = json.loads((self._folder / _RUN_FILE).read_bytes())
            run_id = str(run["run_id"])
            self.cell_id = str(run["cell_id"])
            self.run_id = run_id  # only now, so that a file without a cell leaves the spool empty
            for position, path in enumerate(sorted(self._folder.glob("[0-9]*.pb"))):
                message = AgentMessage.FromString(path.read_bytes())
                if not _belongs_at(message, run_id, position):
                    raise ValueError(f"{path.name} is out of place")
                self.messages.append(message)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, LookupError, TypeError, DecodeError) as error:
            log.error("the spool is damaged", folder=str(self._folder), error=str(error))
            self.is_damaged = True


def _belongs_at(message: AgentMessage, run_id: str, position: int) -> bool:
    """Return whether a message is of this run, and has exactly `position` samples before it."""
    if message.HasField("run_end"):
        return message.run_end.run_id == run_id and message.run_end.sample_count == position
    return message.sample.run_id == run_id and message.sample.index == position
