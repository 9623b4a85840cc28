"""What the benchmarks on one host share: a timed `ctxcert certify`, and the demo's engine."""

import contextlib
import json
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctxcert.v1.sample_pb2 import Sample
from ctxcert_cli.demo.model import demo_model
from tests.support.command import CTXCERT


@dataclass(frozen=True)
class Certification:
    launched_at: float  # by time.monotonic
    wall_s: float
    record: dict[str, Any]
    samples: list[Sample]  # in the order taken


def certify(state_dir: Path, *arguments: object) -> Certification:
    argv = [CTXCERT, "certify", "--json", "--state-dir", state_dir, *map(str, arguments)]
    launched_at = time.monotonic()
    done = subprocess.run(argv, capture_output=True, text=True)
    wall_s = time.monotonic() - launched_at
    if done.returncode:
        sys.exit(done.stderr)
    record = json.loads(done.stdout)
    with contextlib.closing(sqlite3.connect(state_dir / "ctxcert.db")) as db:
        stored = dict(db.execute("SELECT run_id || '/' || position, sample FROM samples"))
    samples = [Sample.FromString(stored[name]) for name in record["provenance"]["sample_ids"]]
    return Certification(launched_at, wall_s, record, samples)


def busy_s(samples: Sequence[Sample]) -> float:
    """By the engine's own clock."""
    return sum(sample.prefill_ms + sample.decode_ms for sample in samples) / 1000


@contextlib.contextmanager
def demo_engine(window_tokens: int, threads: int) -> Iterator[str]:
    """Gives its URL. The engine ends when its standard input closes."""
    flags = ["--model", demo_model(), "--alias", "demo", "--ctx-size", window_tokens, "--threads", threads]
    argv = [sys.executable, "-m", "ctxcert_cli.demo.engine", *map(str, flags)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as engine:
        assert engine.stdout
        yield engine.stdout.readline().decode().strip() or sys.exit("the demo's engine did not start")
