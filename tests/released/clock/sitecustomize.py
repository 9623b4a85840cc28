"""Starts a Python process's clock at the Unix time in TEST_CLOCK_S. Python loads this file from PYTHONPATH.

Recorded certificates expire after 30 days, so they are read at the time when they were written.
"""

import ctypes
import gc
import os
import sys
import time
from datetime import datetime

_real_time = time.time
_OFFSET_S = float(os.environ["TEST_CLOCK_S"]) - _real_time()


def _shifted_time():
    """Shifts the time for ctxcert only. gRPC makes its deadlines from it, and checks them against the real clock."""
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if caller.startswith("ctxcert"):
        return _real_time() + _OFFSET_S
    return _real_time()


def _shifted_now(cls, tz=None):
    return cls.fromtimestamp(_real_time() + _OFFSET_S, tz)


time.time = _shifted_time

# The method is replaced inside the built-in class, because cryptography refuses to work with a subclass.
[_attributes] = gc.get_referents(datetime.__dict__)
_attributes["now"] = classmethod(_shifted_now)
ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime))
