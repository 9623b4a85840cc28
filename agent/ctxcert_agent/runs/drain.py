"""Taking a server out of service for a run, and putting it back whatever happens."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import structlog

from ctxcert.system.state import write_durably
from ctxcert.v1.sample_pb2 import ERROR_KIND_SETUP
from ctxcert_agent.config import Source
from ctxcert_agent.failure import Failure
from ctxcert_agent.runs.supervisor import run_command

log = structlog.get_logger()

_LIMIT_S = 600


class Drain:
    """The restore command is on disk from before the drain begins, so that the next start finds it after a crash."""

    def __init__(self, state_dir: Path) -> None:
        self._owed = state_dir / "restore.json"
        self._drained: Source | None = None
        self.hindrance = ""

    @property
    def is_owed(self) -> bool:
        return os.path.exists(self._owed)  # noqa: PTH110 - Path.exists raises where it may not look

    async def prepare_for(self, source: Source) -> None:
        if source == self._drained:
            return
        await self.restore()
        if self.hindrance:
            raise Failure(ERROR_KIND_SETUP, self.hindrance)
        if source.drain:
            try:
                write_durably(self._owed, json.dumps(source.restore).encode())
            except OSError as error:
                raise Failure(ERROR_KIND_SETUP, f"cannot write {self._owed}: {error.strerror}") from None
            await _run("drain", source.drain)
            self._drained = source

    async def restore(self) -> None:
        """A failure stays owed, and stops all work until a later try succeeds."""
        self._drained, self.hindrance = None, ""
        if not self.is_owed:
            return
        try:
            await _run("restore", json.loads(self._owed.read_bytes()))
            self._owed.unlink()
        except (Failure, OSError, ValueError) as error:
            self.hindrance = f"a backend is still drained: {error}; if it is back in service, delete {self._owed}"
            log.error("restore failed", error=str(error))


async def _run(name: str, argv: Sequence[str]) -> None:
    log.info("running a command", name=name, program=argv[0])
    if problem := await run_command(argv, _LIMIT_S):
        raise Failure(ERROR_KIND_SETUP, f"the {name} command {problem}")
