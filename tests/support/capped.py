"""Running `ctxcert` under a cap on memory and processor time, which its workers inherit."""

import subprocess
import sys

from tests.support.command import CTXCERT, Result, environment

MEMORY_BYTES = 600 * 2**20
PROCESSOR_S = 30
_UNDER_THE_CAP = f"""
import os, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES}, {MEMORY_BYTES}))
resource.setrlimit(resource.RLIMIT_CPU, ({PROCESSOR_S}, {PROCESSOR_S}))
os.execv(sys.argv[1], sys.argv[1:])
"""


def capped(*arguments, stdin=subprocess.DEVNULL):
    argv = [sys.executable, "-S", "-c", _UNDER_THE_CAP, CTXCERT, *map(str, arguments)]
    done = subprocess.run(argv, stdin=stdin, capture_output=True, text=True, env=environment(), timeout=280)
    assert "Traceback" not in done.stderr, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)
