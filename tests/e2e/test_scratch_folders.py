"""The temporary folders of an agent and of `certify`: under any TMPDIR, and after kill -9."""

import signal

import psutil
import pytest

from tests.e2e.test_fleet_faults import Gate
from tests.support.command import wait_until

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["x" * 200, "a b?c#d%41"], ids=["long", "odd"])
def test_certify_works_under_any_tmpdir(certify, scripted, stand_in, tmp_path, name):
    temporary = tmp_path / name
    temporary.mkdir()

    result = certify(scripted().url, "--contenox", stand_in, env={"TMPDIR": str(temporary)})

    assert (result.record["provisional_context"], list(temporary.iterdir())) == (1024, [])


@pytest.mark.parametrize("worker_too", [False, True])
def test_a_killed_agent_leaves_no_scratch_folder(real_fleet, scripted, stand_in, tmp_path, worker_too):
    temporary = tmp_path / ("x" * 200)
    others = temporary / "ctxcert-of-another-agent"
    others.mkdir(parents=True)
    gate = Gate(2)
    real_fleet.start()
    agent = real_fleet.agent("a", scripted(on_turn=gate).url, backend=f'contenox = "{stand_in}"', interval_s=60)
    agent.start(TMPDIR=str(temporary))
    assert gate.reached.wait(60)
    [scratch] = set(temporary.iterdir()) - {others}
    assert any(scratch.iterdir())

    if worker_too:
        agent.process.send_signal(signal.SIGSTOP)  # so that it cannot tidy up after its worker
        for child in psutil.Process(agent.process.pid).children(recursive=True):
            child.kill()
    agent.stop(signal.SIGKILL)
    gate.opened.set()
    if worker_too:
        assert scratch.exists()
        agent.start(TMPDIR=str(temporary))

    wait_until(lambda: not scratch.exists())
    assert others.exists()
