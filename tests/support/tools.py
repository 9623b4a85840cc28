"""Outside programs that some tests need."""

import os
import shutil

import pytest


def need(program):
    """Return a program's path. Without it the test is skipped, or fails where .ci/run has installed everything."""
    if path := shutil.which(program):
        return path
    if os.environ.get("CTXCERT_REQUIRE_TOOLS"):
        pytest.fail(f"{program} is not on PATH, and CTXCERT_REQUIRE_TOOLS is set")
    pytest.skip(f"{program} is not on PATH")
