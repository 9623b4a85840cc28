"""`certify --dry-run`: the plan of one request, without a turn and without loading the model."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ctxcert.errors import CannotMeasure
from ctxcert.v1.control_service_pb2 import CertifyRequest
from ctxcert.v1.plan_pb2 import Plan
from ctxcert_agent.cells.describe import find_cell
from ctxcert_agent.config import Settings
from ctxcert_agent.failure import Failure
from ctxcert_agent.target import Target
from ctxcert_aggregator.admin.plans import plan_for


async def plan(target: Target, request: CertifyRequest, state_dir: Path) -> Plan:
    """Read the cell and the store, and return what the request would do."""
    target = replace(target, may_load=False)
    cache_dir = Settings(state_dir=state_dir, sources=[], labels={}, attended=True).cache_dir
    with tempfile.TemporaryDirectory(prefix="ctxcert-") as scratch:
        try:
            # The cache remembers models that are not loaded now. Where there is none, none is made.
            found = await find_cell(target, cache_dir if cache_dir.is_dir() else Path(scratch))
        except Failure as failure:
            raise CannotMeasure(str(failure)) from None
    return await plan_for(request, found.cell, state_dir)
