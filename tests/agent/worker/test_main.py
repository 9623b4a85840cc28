"""The worker as a process: its pipes, its signal and its imports."""

import signal
import subprocess
import sys
import threading

import pytest

from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.run_pb2 import RunEnd
from ctxcert_agent.worker.assignment import from_line
from tests.agent.worker.runs import run_of, step


def start_worker(assignment, *options, stderr=None):
    command = [sys.executable, *options, "-m", "ctxcert_agent.worker"]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)
    worker.stdin.write(assignment.to_line())
    worker.stdin.flush()
    return worker


def test_it_writes_samples_and_then_the_end_without_loading_grpcio_or_pydantic(scripted, assign, tmp_path):
    assignment = assign(scripted(), run_of(step("load")))

    with (tmp_path / "imports").open("w") as log, start_worker(assignment, "-X", "importtime", stderr=log) as worker:
        first, last = map(from_line, worker.stdout)

    assert (first.sample.kind, last.run_end, worker.returncode) == (pb.TURN_KIND_LOAD, RunEnd(run_id="run-1"), 0)
    imported = {line.split()[-1] for line in (tmp_path / "imports").read_text().splitlines()}
    assert imported & {"h11", "grpc", "pydantic"} == {"h11"}


@pytest.mark.parametrize(
    "stop",
    [lambda worker: worker.stdin.close(), lambda worker: worker.send_signal(signal.SIGTERM)],
    ids=["stdin closes", "SIGTERM"],
)
def test_it_stops_in_mid_turn_and_reports_no_error(scripted, assign, stop):
    in_turn = threading.Event()

    def hang(turn):
        in_turn.set()
        return "hang"

    with start_worker(assign(scripted(on_turn=hang), run_of(step("load")))) as worker:
        assert in_turn.wait(60)
        stop(worker)
        [message] = map(from_line, worker.stdout)

    assert message.run_end == RunEnd(run_id="run-1")
