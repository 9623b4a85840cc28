"""Taking a server out of service for a run, and putting it back whatever happens."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import structlog

from ctxcert.system.state import write_durably
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP
from ctxcert_agent.config import CellSource
from ctxcert_agent.failure import Failure
from ctxcert_agent.runs.supervisor import run_command

log = structlog.get_logger()

_LIMIT_S = 600


class Drain:
    """Runs the operator's drain and restore commands.

    The restore command is saved before the drain begins, so that the next start finds it after a crash.
    """

    def __init__(self, state_dir: Path) -> None:
        self._restore_file = state_dir / "restore.json"
        self._drained: CellSource | None = None
        self.blocked_reason = ""

    @property
    def is_owed(self) -> bool:
        """Whether a restore command still has to run."""
        return os.path.exists(self._restore_file)  # noqa: PTH110 - Path.exists raises without permission

    async def prepare_for(self, source: CellSource) -> None:
        """Drain this backend if it has a drain command, after restoring any other. Raise Failure if either fails."""
        if source == self._drained:
            return
        await self.restore()
        if self.blocked_reason:
            raise Failure(ERROR_KIND_SETUP, self.blocked_reason)
        if source.drain:
            try:
                write_durably(self._restore_file, json.dumps(source.restore).encode())
            except OSError as error:
                raise Failure(ERROR_KIND_SETUP, f"cannot write {self._restore_file}: {error.strerror}") from None
            await _run("drain", source.drain)
            self._drained = source

    async def restore(self) -> None:
        """Run the restore command, if one is owed. If it fails, all work is blocked until a later try succeeds."""
        self._drained = None
        self.blocked_reason = ""
        if not self.is_owed:
            return
        try:
            await _run("restore", json.loads(self._restore_file.read_bytes()))
            self._restore_file.unlink()
        except (Failure, OSError, ValueError) as error:
            self.blocked_reason = (
                f"a backend is still drained: {error}; if it is back in service, delete {self._restore_file}"
            )
            log.error("restore failed", error=str(error))


async def _run(name: str, argv: Sequence[str]) -> None:
    log.info("running a command", name=name, program=argv[0])
    if problem := await run_command(argv, _LIMIT_S):
        raise Failure(ERROR_KIND_SETUP, f"the {name} command {problem}")
