"""Outside programs that some tests need."""

import os
import shutil

import pytest


def need(program):
    """Its path. Without it the test is skipped, except where .ci/run has promised to install everything."""
    if path := shutil.which(program):
        return path
    if os.environ.get("CTXCERT_REQUIRE_TOOLS"):
        pytest.fail(f"{program} is not on PATH, and CTXCERT_REQUIRE_TOOLS is set")
    pytest.skip(f"{program} is not on PATH")
