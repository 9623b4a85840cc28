"""What one turn shows, whatever its kind: whether it ended, filled its tier, was disturbed or reused a cache."""

from collections.abc import Sequence

from ctxcert.messages import measured
from ctxcert.tiers import tolerance_tokens
from ctxcert.v1.sample_pb2 import ENDING_LENGTH, ENDING_STOP, Sample
from ctxcert_aggregator.judge import device_checks
from ctxcert_aggregator.judge.turn_kinds import LOAD, TIMED, TURN_KINDS

FULL_OUTPUT = 0.9  # the share of the output cap that counts as an answer of full length


def completed(sample: Sample) -> bool:
    """Return whether the turn ran to its end, without being cancelled and without an error."""
    return sample.ending in (ENDING_STOP, ENDING_LENGTH)


def fills(sample: Sample) -> bool:
    """Return whether prompt and output cap fill the turn's tier, by the backend's count."""
    prompt = measured(sample, "prompt_tokens")
    least = sample.tier_tokens - tolerance_tokens(sample.tier_tokens)
    return prompt is not None and prompt + sample.output_cap_tokens >= least


def disturbance(sample: Sample) -> str | None:
    """Return why a turn's timing is set aside, if it is. Its own slowness is never a reason."""
    return sample.disturbance or device_checks.disturbance(sample)


def undisturbed(samples: Sequence[Sample]) -> list[Sample]:
    """Return the turns that were completed with nothing else using the backend or the device."""
    return [sample for sample in samples if completed(sample) and not disturbance(sample)]


def cold_prefill_ms(samples: Sequence[Sample]) -> float | None:
    """Return what a token costs with nothing cached. The fastest turn is taken, which makes reuse hardest to infer."""
    rates = []
    for sample in samples:
        if sample.fresh_nonce and sample.kind != LOAD and sample.prefill_ms and sample.sent_tokens:
            rates.append(sample.prefill_ms / sample.sent_tokens)
    return min(rates, default=None)


def stable_reused(sample: Sample, cold_ms_per_token: float | None) -> bool | None:
    """Return whether the stable context was reused, by the backend's counter or else by timing. None is unknown."""
    least_share = TURN_KINDS[sample.kind].reused_share
    if least_share is None:
        return None
    reused = measured(sample, "reused_tokens")
    stable = measured(sample, "stable_tokens")
    if reused is not None and stable is not None:
        return reused >= least_share * stable

    prefill_ms = measured(sample, "prefill_ms")
    sent = measured(sample, "sent_tokens")
    if prefill_ms is None or cold_ms_per_token is None or not stable or not sent:
        return None
    if sample.kind in TIMED and TIMED[sample.kind].is_conversation:
        # A backend may compute the conversation again and still have reused the stable part.
        return prefill_ms < (sent - stable / 2) * cold_ms_per_token
    return prefill_ms < sent / 2 * cold_ms_per_token
