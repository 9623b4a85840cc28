"""The wheel, built and installed into an environment of its own. That takes a few seconds and no network."""

import os
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from tests.support.command import Result, environment

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Installed:
    wheel: Path
    bin: Path  # has ctxcert and python

    def environment(self, **extra):
        """Return the variables for a shell in which `ctxcert` and `python` are the installed ones."""
        path = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        return environment(**{"PATH": path, "PYTHONPATH": ""} | extra)

    def ctxcert(self, *arguments, cwd, **env):
        """Run the installed command to its end."""
        argv = [self.bin / "ctxcert", *map(str, arguments)]
        done = subprocess.run(argv, cwd=cwd, env=self.environment(**env), capture_output=True, text=True, timeout=280)
        assert "Traceback" not in done.stderr, done.stderr
        return Result(done.returncode, done.stdout, done.stderr)


def install_wheel(folder):
    """Build the wheel and install it under `folder`. Its libraries are those of the running environment."""
    build = [sys.executable, "-m", "build", "--quiet", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True)
    [wheel] = folder.glob("*.whl")
    prefix = folder / "venv"
    venv.create(prefix, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel], check=True)
    # Python reads no .pth files in a folder that is added this way, so the checkout's editable install stays out.
    [libraries] = prefix.glob("lib/*/site-packages")
    (libraries / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return Installed(wheel, prefix / "bin")
