"""Rough lengths of time, for estimates."""

SECONDS_BELOW_S = 90
_MINUTES_BELOW_S = 7200


def format_duration(seconds: float) -> str:
    if seconds < SECONDS_BELOW_S:
        return f"{seconds:.0f} s"
    if seconds < _MINUTES_BELOW_S:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
