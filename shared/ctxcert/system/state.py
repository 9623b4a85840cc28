"""State directories: one owner at a time, and files that are whole or absent after any crash."""

import contextlib
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ctxcert.errors import CannotMeasure, ConfigError

ADMIN_SOCKET = "admin.sock"  # in an aggregator's state directory
AGENT_SOCKET = "agent.sock"  # in an agent's, unless systemd gives it RUN_DIR
RUN_DIR = Path("/run/ctxcert")
LONGEST_SOCKET_PATH = 100
IDENTITY_FILE = "identity.pem"  # the key and its certificate, so that one rename replaces both
NODE_FILE = "node.json"  # in an agent's state directory
KEYS_FILE = "keys.pem"  # beside an agent's socket
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
_NEARLY_FULL_BYTES = 1 << 20


@contextlib.contextmanager
def own(state_dir: Path) -> Iterator[None]:
    """Create and lock a state directory. Two owners would write the same files, and spoil each other's timings."""
    try:
        state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (state_dir / "lock").open("w")
    except OSError as error:
        check_disk(state_dir, error)
        raise ConfigError(f"cannot use the state directory {state_dir}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotMeasure(f"another ctxcert is using {state_dir}", "stop it or wait for it to finish") from None
        yield


def check_disk(path: Path, error: OSError | None = None) -> None:
    """After a failure to write at a path, raise CannotMeasure if its disk is at fault.

    systemd starts a service again after that error, and never after a ConfigError.
    """
    path = path.absolute()
    # Path.exists raises where it may not look.
    existing = next(filter(os.path.exists, (path, *path.parents))).resolve()
    usage = os.statvfs(existing)
    if usage.f_flag & os.ST_RDONLY:
        problem = "is read-only"
    elif usage.f_blocks and usage.f_bavail * usage.f_frsize < _NEARLY_FULL_BYTES:
        problem = "is full"
    elif usage.f_files and not usage.f_favail:
        problem = "is full, with no room for another file"
    elif error and error.errno in _DISK_ERRORS:
        problem = f"fails ({error.strerror})"
    else:
        return
    disk = next(filter(os.path.ismount, (existing, *existing.parents)))
    raise CannotMeasure(f"cannot write to {path}: the disk at {disk} {problem}", "fix that and start again") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a private file to fill. It takes the place of `path` once it is on the disk."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    partial = Path(name)
    try:
        yield partial
        os.fsync(descriptor)
        partial.replace(path)
    finally:
        os.close(descriptor)
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Write a folder's entries to the disk, so that a rename in it survives a crash."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write a file so that, after any crash, it holds either the old data or all of the new."""
    with replacing(path) as partial:
        partial.write_bytes(data)
        partial.chmod(mode)
