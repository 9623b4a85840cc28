"""A Debian root, booted under its own systemd with no network. What it writes is kept in memory, and is then gone."""

import json
import subprocess
from pathlib import Path

import psutil

from tests.support.command import wait_until

_ENVIRONMENT = ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root", "LANG=C.UTF-8"]


class DebianHost:
    def __init__(self, nspawn, root, shared):
        """Boot `root`. It sees the folder `shared` as /media, and nothing else of this machine."""
        options = [
            "--boot",
            "--volatile=overlay",
            "--private-network",
            "--kill-signal=SIGKILL",  # nothing there is worth an orderly shutdown
            "--register=no",
            "--keep-unit",
            "--console=passive",
            "--link-journal=no",
            "--resolv-conf=off",
            "--machine=ctxcert-test",
            f"--bind-ro={shared}:/media",
        ]
        argv = [nspawn, f"--directory={root}", *options]
        self._nspawn = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    def wait_for_boot(self):
        self._init = wait_until(self._find_init)
        wait_until(lambda: self.attempt("systemctl is-system-running").stdout.strip() in ("running", "degraded"))

    def _find_init(self):
        assert self._nspawn.poll() is None, "systemd-nspawn could not boot the root"
        for child in psutil.Process(self._nspawn.pid).children():
            # Before systemd has started there, the process may still have this machine's root.
            if child.name() == "systemd" and not Path(f"/proc/{child.pid}/root").samefile("/"):
                return child.pid
        return None

    def close(self):
        self._nspawn.terminate()
        self._nspawn.wait(120)

    def attempt(self, script, stdin=""):
        """Run shell commands there as root."""
        argv = ["nsenter", f"--target={self._init}", "--all", "env", "-i", *_ENVIRONMENT, "sh", "-ec", script]
        return subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=700)

    def run(self, script, stdin=""):
        """Run shell commands that must succeed, and return what they printed."""
        done = self.attempt(script, stdin)
        print(f"# {script}\n{done.stdout}{done.stderr}")
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout

    def json(self, script):
        return json.loads(self.run(script))

    def existing(self, *paths):
        """Return those of the paths that are there, even as a link to nothing."""
        return [path for path in paths if self.attempt(f"test -e {path} || test -L {path}").returncode == 0]
