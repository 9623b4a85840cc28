"""Whether an estimate may stand in for a turn."""

from ctxcert.facts import number_of
from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.traits import traits_of
from ctxcert_aggregator.judge.evidence import Evidence


def may_rule_out(evidence: Evidence, tokens: int) -> bool:
    """Return whether arithmetic may fail a tier. Inside a window that a server has opened, only a turn may."""
    windows = list(evidence.windows)
    if traits_of(evidence.cell).caller_chooses_window:
        return max(windows, default=0) < tokens - RESERVE_TOKENS  # it would have to be opened for this tier
    if configured := number_of(evidence.cell.facts, "window_tokens"):
        windows.append(int(configured))
    return bool(windows) and max(windows) < tokens - RESERVE_TOKENS
