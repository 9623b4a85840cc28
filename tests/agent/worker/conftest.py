import gc
import tempfile
from pathlib import Path

import pytest

from ctxcert.v1.cell_pb2 import Cell
from ctxcert_agent.target import Target
from ctxcert_agent.worker.assignment import Assignment
from ctxcert_agent.worker.measure import carry_out
from tests.agent.worker.runs import Outcome


@pytest.fixture
def assign(tmp_path):
    """Makes the assignment of a run to a scripted backend. Other keywords go to the target."""

    def assignment(backend, run, dialect="llama-server", facts=None, **target):
        return Assignment(
            run=run,
            cell=Cell(id="cell", facts=facts),
            target=Target(backend.url, dialect, "scripted", **target),
            pids=[],
            cache_dir=tmp_path / "cache",
            scratch=Path(tempfile.mkdtemp(dir=tmp_path)),
        )

    return assignment


@pytest.fixture
def work(assign):
    """Carries out a run in this process, as the worker does."""

    async def outcome(backend, run, **options):
        samples = []
        error = await carry_out(assign(backend, run, **options), samples.append)
        return Outcome(samples, error)

    yield outcome
    gc.unfreeze()  # the worker freezes the heap, which here is pytest's
