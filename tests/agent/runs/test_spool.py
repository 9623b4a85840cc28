"""The spool keeps a run across a restart, and notices damage."""

import pytest

from ctxcert.v1.agent_service_pb2 import AgentMessage
from ctxcert_agent.runs.spool import Spool


def filled(folder):
    spool = Spool(folder)
    spool.begin("run", "cell")
    for index in range(3):
        spool.add(AgentMessage(sample={"run_id": "run", "index": index}))
    return spool


def test_the_spool_gives_back_what_was_written_until_it_is_cleared(folder):
    spool = filled(folder)

    again = Spool(folder)
    spool.clear(refused=True)

    assert (again.run_id, again.messages[2].sample.index, again.is_damaged) == ("run", 2, False)
    assert Spool(folder).run_id == ""
    assert len(list((folder / "refused").glob("*.pb"))) == 3


@pytest.mark.parametrize("content", [None, b"", b"\xff\xff"])
def test_a_spool_with_a_sample_missing_or_torn_says_so(folder, content):
    filled(folder)
    path = folder / "spool" / "000001.pb"

    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)

    assert Spool(folder).is_damaged


def test_a_runs_end_is_kept_but_is_no_sample(folder):
    filled(folder).add(AgentMessage(run_end={"run_id": "run", "sample_count": 3}))

    again = Spool(folder)

    assert (again.has_ended, again.samples, again.is_damaged) == (True, 3, False)


def test_a_run_file_without_its_cell_leaves_the_spool_empty(folder):
    filled(folder)
    (folder / "spool" / "run.json").write_text('{"run_id": "run"}')

    assert Spool(folder).run_id == ""
