"""The gate `decode_bound`: the memory bandwidth allows the budget's time per token."""

from ctxcert.text.units import format_bytes, format_ms
from ctxcert_aggregator.judge import physics
from ctxcert_aggregator.judge.evidence import FAIL, PASS
from ctxcert_aggregator.judge.samples.windows import may_rule_out
from ctxcert_aggregator.judge.tier import Finding, Tier


def check(tier: Tier) -> Finding | None:
    """Return nothing where the bound is not firm enough to rule a tier out. The `decode` gate still measures."""
    bound = physics.decode_bound(tier.cell, tier.tokens)
    if bound is None or not bound.binding:
        return None
    limit = tier.profile.decode_ms_per_token
    figures = (
        f"Reading {format_bytes(bound.bytes_per_token)} for each token at {bound.bandwidth_gb_s:.0f} GB/s takes "
        f"at least {format_ms(bound.ms_per_token)} against a budget of {format_ms(limit)}"
    )
    if bound.ms_per_token <= limit:
        return Finding(PASS, f"{figures}.")
    if not may_rule_out(tier.evidence, tier.tokens):
        return None
    return Finding(FAIL, f"{figures}; try a smaller model or quantization, or a profile that allows more time.")
