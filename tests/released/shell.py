"""Runs many `ctxcert` commands in one child process, so that the libraries are imported once."""

import contextlib
import io
import json
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

from tests.support.command import Result, environment

ROOT = Path(__file__).parents[2]


class Shell:
    def __init__(self, **env):
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=environment(**env),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def run(self, *arguments):
        print(json.dumps([str(argument) for argument in arguments]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"ctxcert crashed on {arguments}"
        return Result(*json.loads(answer))

    def output(self, *arguments):
        """Gives the stdout of a command that must succeed."""
        result = self.run(*arguments)
        assert result.status == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.output(*arguments, "--json"))


def _run_command(main, arguments):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    stderr = io.StringIO()
    sys.argv = ["ctxcert", *arguments]
    status = 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            main()
        except SystemExit as ending:
            status = int(ending.code or 0)
    return status, stdout.buffer.getvalue().decode(), stderr.getvalue()


def _serve():
    main = entry_points(group="console_scripts")["ctxcert"].load()
    for line in sys.stdin:
        print(json.dumps(_run_command(main, json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
