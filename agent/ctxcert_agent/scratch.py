"""The folder in which a run keeps contenox's home, and so the operator's code.

It is not under the state directory: contenox adopts settings from the folders above its own, such as a home.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from pathlib import Path


def new_folder(state_dir: Path) -> tempfile.TemporaryDirectory[str]:
    """Return a private folder, with a name by which the next owner of the state directory can find it."""
    return tempfile.TemporaryDirectory(prefix=_prefix(state_dir))


def remove_leftovers(state_dir: Path) -> None:
    """Remove the folders of earlier processes that were killed. The caller must own the state directory."""
    with contextlib.suppress(OSError):  # a run reports a temporary folder that cannot be used
        for folder in Path(tempfile.gettempdir()).glob(f"{_prefix(state_dir)}*"):
            if folder.lstat().st_uid == os.geteuid():
                shutil.rmtree(folder, ignore_errors=True)


def _prefix(state_dir: Path) -> str:
    """Name the state directory by its inode too, since containers that share /tmp may use the same path."""
    name = f"{state_dir.resolve()!r} {state_dir.stat().st_ino}"
    return f"ctxcert-{hashlib.sha256(name.encode()).hexdigest()[:12]}-"
