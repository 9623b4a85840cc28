"""A disk that a test can fill."""

import contextlib
import os
import subprocess


@contextlib.contextmanager
def small_disk(path):
    """Mount a small file system at `path`. Give a function that fills it and one that frees it. Needs root."""
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", path]
    if os.geteuid() != 0 or subprocess.run(mount).returncode != 0:
        raise PermissionError("cannot mount a small file system")

    def fill():
        with contextlib.suppress(OSError), (path / "filler").open("ab", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass

    try:
        yield fill, (path / "filler").unlink
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
