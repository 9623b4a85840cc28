"""Labels that help to read a record. None of them passes or fails a tier."""

from ctxcert.facts import number_of, text_of
from ctxcert.v1.cell_pb2 import Cell

# Between the fastest 24 GB cards (about 1,000 GB/s) and the RTX 5090 (1,792 GB/s).
_HIGH_BANDWIDTH_GB_S = 1400
# Two steps of the usual ladder.
_CAPACITY_RATIO = 4


def hardware_class(cell: Cell) -> str | None:
    """Return the class of the cell's devices, or None for hardware that is in none of the seven."""
    kind = text_of(cell.facts, "device_kind")
    memory_type = (text_of(cell.facts, "memory_type") or "").upper()
    if kind == "appliance":
        return "specialist appliance"
    if kind != "gpu":
        return None
    if (text_of(cell.facts, "accelerator_model") or "").startswith("Apple "):
        return "Apple unified memory"
    if memory_type.startswith("HBM"):
        return "HBM datacenter accelerator"
    if not memory_type.startswith("GDDR"):
        return None
    # Drivers report up to 7% less than the nominal size, for ECC and their own use.
    size_gib = (number_of(cell.facts, "memory_bytes") or 0) / 2**30
    bandwidth = number_of(cell.facts, "memory_bandwidth_gb_s")
    if 14.5 <= size_gib <= 16.5:
        return "16 GB GDDR card"
    if 44 <= size_gib <= 97:
        return "48-96 GB pro GDDR card"
    if bandwidth and 22 <= size_gib <= 33 and bandwidth < _HIGH_BANDWIDTH_GB_S:
        return "24-32 GB mid-bandwidth card"
    if bandwidth and 29 <= size_gib <= 33:
        return "32 GB high-bandwidth card"
    return None


def cell_reading(fits_context: int, served_context: int) -> str | None:
    """Return whether the cell fits far more than it serves, as a label. With either figure at 0 there is none."""
    if not fits_context or not served_context:
        return None
    return "capacity cell" if fits_context >= _CAPACITY_RATIO * served_context else "interactive cell"
