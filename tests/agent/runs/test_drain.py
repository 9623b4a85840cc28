"""A drained server is put back whatever happens."""

import pytest

from ctxcert_agent.config import CellSource
from ctxcert_agent.failure import Failure
from ctxcert_agent.runs.drain import Drain
from ctxcert_agent.target import Target


async def test_a_failed_drain_is_still_restored_and_a_failed_restore_stays_owed(folder):
    drain, flag = Drain(folder), folder / "flag"
    source = CellSource(Target(""), drain=("false",), restore=("rmdir", str(flag)))

    with pytest.raises(Failure, match="the drain command ended with status 1"):
        await drain.prepare_for(source)
    with pytest.raises(Failure, match="still drained: the restore command ended with status 1"):
        await drain.prepare_for(CellSource(Target("")))
    flag.mkdir()
    await drain.restore()

    assert (drain.blocked_reason, drain.is_owed, flag.exists()) == ("", False, False)
