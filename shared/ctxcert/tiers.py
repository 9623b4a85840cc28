"""What it means to fill a tier. The agent aims for it and the judge checks it."""

# contenox keeps this much of a window back for itself, which is no clamp.
RESERVE_TOKENS = 64


def tolerance_tokens(tier_tokens: int) -> int:
    """How far prompt plus output cap may fall short of the tier."""
    return max(128, tier_tokens // 100)
