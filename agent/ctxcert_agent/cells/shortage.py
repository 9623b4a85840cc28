"""Telling the agent's own lack of files, memory or disk from trouble with a backend.

Most readers take a file that they cannot open for a fact that is unknown. So a shortage looks like a changed cell.
"""

import contextlib
import errno
import os

from ctxcert.v1.sample_pb2 import ERROR_KIND_BUSY
from ctxcert_agent.failure import Failure

_ERROR_NUMBERS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)
_NO_THREAD = "can't start new thread"
_SPARE_FILES = 16  # more than a check has open at once


def behind(error: BaseException) -> Failure | None:
    """Return an outage if the error, or one that led to it, is a shortage on the agent's side."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno in _ERROR_NUMBERS:
            return _outage(os.strerror(cause.errno))
        if isinstance(cause, MemoryError) or (isinstance(cause, RuntimeError) and str(cause) == _NO_THREAD):
            return _outage(str(cause) or "out of memory")
        cause = cause.__context__
    return None


def of_files() -> Failure | None:
    """Return an outage if the agent cannot open as many files now as a check needs."""
    with contextlib.ExitStack() as files:
        try:
            for _ in range(_SPARE_FILES):
                files.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return behind(error)
    return None


def _outage(cause: str) -> Failure:
    return Failure(ERROR_KIND_BUSY, f"the agent is short of resources: {cause}")
