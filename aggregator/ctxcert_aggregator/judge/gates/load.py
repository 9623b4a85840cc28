"""The gate `load`: a tier is certified only after the backend has been kept busy there, so that heat can show."""

import math
import statistics

from ctxcert.text.units import format_ms
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.figures.tally import need_more, tally_of
from ctxcert_aggregator.judge.samples.waves import share_of_wave, wave_id
from ctxcert_aggregator.judge.tier import Finding, Tier
from ctxcert_aggregator.judge.turn_kinds import COLD, WARM, Kind
from ctxcert_aggregator.policy.profiles import least_load_s

_COOLING_PAUSE_MS = 60_000
# A node that keeps making way for its users may never get one long stretch. They keep its device warm meanwhile.
TIMES_IN_PIECES = 3


def check(tier: Tier) -> Finding | None:
    least_ms = 1000 * least_load_s(tier.profile)
    if not tier.certifies or not least_ms:
        return None
    stretches = tier.remembered("stretches", lambda: stretches_ms(tier))
    limit = f"and the profile asks for at least {format_ms(least_ms)}"
    if max(stretches) >= least_ms:
        return Finding(PASS, f"The backend was kept busy for {format_ms(max(stretches))} without a pause, {limit}.")
    in_pieces = f"The backend was kept busy for {format_ms(sum(stretches))}"
    if sum(stretches) >= TIMES_IN_PIECES * least_ms:
        return Finding(PASS, f"{in_pieces} in {len(stretches)} stretches, {limit}.")
    lacking_ms = min(least_ms - stretches[-1], TIMES_IN_PIECES * least_ms - sum(stretches))
    sentence = f"{in_pieces}, at most {format_ms(max(stretches))} of it without a pause, {limit}."
    return Finding(INCONCLUSIVE, sentence, need_more(tier, WARM, _warm_turns_to_fill(tier, lacking_ms)))


def stretches_ms(tier: Tier) -> list[float]:
    """Return the time of a tier's turns in each stretch of the series that no long pause broke."""
    stretches = [0.0]
    last_end_ms = math.inf
    last_wave = None
    for sample in tier.evidence.samples:
        started = sample.started_at
        started_ms = started.seconds * 1000 + started.nanos // 10**6  # `ToMilliseconds` is much slower
        if started_ms - last_end_ms > _COOLING_PAUSE_MS and stretches[-1]:
            stretches.append(0.0)
        end_ms = started_ms + sample.turn_ms
        wave = wave_id(sample) if sample.HasField("company") and sample.company.wave else None
        is_same_wave = wave is not None and wave == last_wave
        last_end_ms = max(last_end_ms, end_ms) if is_same_wave else end_ms
        last_wave = wave
        if _is_at(tier, sample):
            stretches[-1] += max(0, sample.turn_ms - sample.load_ms) * share_of_wave(sample)
    return stretches


def _is_at(tier: Tier, sample: Sample) -> bool:
    return sample.tier_tokens == tier.tokens and not sample.short_context


def _warm_turns_to_fill(tier: Tier, lacking_ms: float) -> int:
    """Return how many warm turns take the time that the cold turns still to come will leave."""
    cold = tally_of(tier, COLD)
    cold_ms = tier.rule(COLD).lacking(cold.count, cold.misses) * _median_turn_ms(tier, COLD)
    return max(1, math.ceil((lacking_ms - cold_ms) / _median_turn_ms(tier, WARM)))


def _median_turn_ms(tier: Tier, kind: Kind) -> float:
    """Return the median time of a kind's hits. Screening has shown that there are some."""
    return max(1, statistics.median(turn.sample.turn_ms for turn in tier.scored(kind) if turn.hit))
