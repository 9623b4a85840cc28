"""The cheap check between runs: is the model still where, and as wide as, its record says?"""

from ctxcert.facts import text_of
from ctxcert.messages import measured
from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge import device_checks

# These load a model when it is asked for, so an empty device is no fallback.
_ON_DEMAND = ("ollama", "modeld")


def failed_check(cell: Cell, check: Sample, claim: int) -> str | None:
    if fault := device_checks.device_fault([check]):
        return fault
    backend, window = text_of(cell.facts, "backend"), measured(check, "window_tokens")
    # Callers may ask for a window of their own, so this is only for a server whose settings cannot be read.
    if backend != "modeld" and "backend_settings" not in cell.facts and window and window < claim - RESERVE_TOKENS:
        return f"The backend's window is now {window:.0f} tokens, and the record says {claim}."
    if backend == "modeld" and window and window > claim + RESERVE_TOKENS:
        return None  # a user has opened more than the record claims, and what that displaces is not its fault
    if backend in _ON_DEMAND and not check.placement.ListFields():
        return None
    share = measured(check.placement, "accelerator_share")
    if text_of(cell.facts, "device_kind") == "gpu" and share is not None and share < 1:
        return f"Only {share:.0%} of the model is on the accelerator."
    return device_checks.driver_fallback(cell, check)
