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

_RESERVE_BYTES = 8 * 2**20  # far more than the longest run writes


class Spool:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "spool"
        self.run_id = self.cell_id = ""
        self.messages: list[AgentMessage] = []  # its samples in order, and then its end
        self.is_damaged = False  # what was found on disk is not all that was written
        self._is_on_disk = True
        self._load()

    @property
    def has_ended(self) -> bool:
        return bool(self.messages) and self.messages[-1].HasField("run_end")

    @property
    def samples(self) -> int:
        return len(self.messages) - self.has_ended

    def hindrance(self) -> str:
        try:
            free = shutil.disk_usage(self._folder.parent).free
        except OSError as error:
            return f"the spool cannot be used: {error.strerror}"
        full = f"the spool is full: {self._folder.parent} needs {format_bytes(_RESERVE_BYTES)} free"
        return full if free < _RESERVE_BYTES else ""

    def begin(self, run_id: str, cell_id: str) -> bool:
        """False, as from `add`, when the disk did not take it."""
        self.run_id, self.cell_id, self._is_on_disk = run_id, cell_id, True
        shutil.rmtree(self._folder, ignore_errors=True)
        return self._write("run.json", json.dumps({"run_id": run_id, "cell_id": cell_id}).encode())

    def add(self, message: AgentMessage) -> bool:
        """It is sent even if the disk is full: leaving a sample out could leave out a miss."""
        written = self._write(f"{len(self.messages):06}.pb", message.SerializeToString())
        self.messages.append(message)
        return written

    def clear(self, *, refused: bool) -> None:
        """The last run that was refused is kept for a look, where it holds up nothing."""
        with contextlib.suppress(OSError):
            if refused:
                aside = self._folder.with_name("refused")
                shutil.rmtree(aside, ignore_errors=True)
                self._folder.rename(aside)
            (self._folder / "run.json").unlink()  # first, so that a crash leaves no run with samples missing
        shutil.rmtree(self._folder, ignore_errors=True)
        self.run_id, self.cell_id, self.messages, self.is_damaged = "", "", [], False

    def _write(self, name: str, data: bytes) -> bool:
        try:
            if self._is_on_disk:
                self._folder.mkdir(exist_ok=True)
                write_durably(self._folder / name, data)
        except OSError as error:
            log.error("cannot write to the spool", folder=str(self._folder), error=error.strerror)
            self._is_on_disk = False
            # After a crash, what is left must not pass for all that the run saw.
            with contextlib.suppress(OSError):
                (self._folder / "run.json").unlink()
        return self._is_on_disk

    def _load(self) -> None:
        try:
            run = json.loads((self._folder / "run.json").read_bytes())
            self.run_id, self.cell_id = str(run["run_id"]), str(run["cell_id"])
            for position, path in enumerate(sorted(self._folder.glob("[0-9]*.pb"))):
                message = AgentMessage.FromString(path.read_bytes())
                is_next = (message.sample.run_id, message.sample.index) == (self.run_id, position)
                if not is_next and (message.run_end.run_id, message.run_end.sample_count) != (self.run_id, position):
                    raise ValueError(f"{path.name} is out of place")
                self.messages.append(message)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, LookupError, TypeError, DecodeError) as error:
            log.error("the spool is damaged", folder=str(self._folder), error=str(error))
            self.is_damaged = True
