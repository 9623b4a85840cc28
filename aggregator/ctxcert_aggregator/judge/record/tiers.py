"""A record's result for each tier."""

from collections.abc import Sequence

from ctxcert.messages import label, measured
from ctxcert.v1.record_pb2 import GateResult, Latency, Percentiles, Quality, TierResult, Verdict
from ctxcert.v1.sample_pb2 import ProbeKind, Sample
from ctxcert_aggregator.judge.climb.attempts import fruitless_tries
from ctxcert_aggregator.judge.climb.ladder import Check, Ladder, Rung
from ctxcert_aggregator.judge.evidence import CLIMBS, FAIL, INCONCLUSIVE, NOT_RUN, PASS, Climb, Evidence
from ctxcert_aggregator.judge.figures.margin import spread_of
from ctxcert_aggregator.judge.gates import load
from ctxcert_aggregator.judge.record import agent, renewed
from ctxcert_aggregator.judge.record.tokens import median_tokens
from ctxcert_aggregator.judge.samples.incidents import errors_at
from ctxcert_aggregator.judge.samples.percentiles import percentiles_of
from ctxcert_aggregator.judge.samples.probes import BANDS, PROBE_KINDS, Baseline, score_probes
from ctxcert_aggregator.judge.samples.scoring import TimeFigure, count_hits, count_misses, count_set_aside
from ctxcert_aggregator.judge.samples.turns import completed
from ctxcert_aggregator.judge.tier import TOO_SMALL
from ctxcert_aggregator.judge.turn_kinds import COLD, CONFIRMED_BY, TIMED, TURN_KINDS, Kind

_WORST_FIRST = [FAIL, INCONCLUSIVE, NOT_RUN, PASS]


def results(evidence: Evidence, ladder: Ladder) -> list[TierResult]:
    """Return a result for every tier of the profile, reached or not."""
    reached = [_result(rung) for rung in ladder.rungs]
    if ladder.basis and not ladder.needs:
        return renewed.with_other_tiers(reached[0], ladder.basis)
    not_reached = [
        TierResult(tokens=tokens, verdict=NOT_RUN, cold=Latency(verdict=NOT_RUN), warm=Latency(verdict=NOT_RUN))
        for tokens in evidence.profile.tiers[len(reached) :]
    ]
    return reached + not_reached


def quality(baseline: Baseline, samples: Sequence[Sample]) -> Quality:
    """Return the scores of the probes among some samples."""
    asked = score_probes(samples)
    counted = asked.of_kinds(baseline.kinds or PROBE_KINDS)
    scores = Quality(total=counted.score(), out_of_output=asked.unfinished)
    for kind in PROBE_KINDS:
        score = asked.of_kinds([kind]).score()
        if score.count:
            scores.by_kind[label(ProbeKind, kind)].CopyFrom(score)
    if counted:
        scores.by_depth.extend(band.score() for band in counted.by_depth(BANDS))
    if baseline.kinds:
        scores.limit = baseline.limit
    return scores


def is_too_small(tier: TierResult) -> bool:
    """Return whether the ladder passed over a tier because the agent has no room in it."""
    return not tier.failed_gates and any(gate.code == TOO_SMALL for gate in tier.gates)


def first_with_room(tiers: Sequence[TierResult]) -> TierResult:
    """Return the lowest tier that is not too small for the agent, or else the lowest."""
    return next((tier for tier in tiers if not is_too_small(tier)), tiers[0])


def most_telling_open_check(rung: Rung) -> Check:
    """Return the inconclusive check that names the most causes."""
    open_checks = [check for check in rung.checks if check.finding.verdict == INCONCLUSIVE]
    needed = [check for check in open_checks if _is_needed(rung, check)]
    return max(needed, key=lambda check: len(sentences_of(rung, check)))


def _result(rung: Rung) -> TierResult:
    samples = rung.tier.samples()
    result = TierResult(
        tokens=rung.tokens,
        verdict=_worst([rung.verdict(climb) for climb in CLIMBS]),
        failed_gates=dict.fromkeys(check.gate.name for check in rung.failures),
        gates=[_gate_result(rung, check) for check in rung.checks],
        quality=quality(rung.tier.baseline, samples),
        load_s=sum(load.stretches_ms(rung.tier)) / 1000,
        backend_memory_bytes=_backend_memory_bytes(rung),
        set_aside=sum(count_set_aside(rung.tier.scored(kind)) for kind in TIMED),
        errors=errors_at(rung.tier.evidence, rung.tokens),
        agent=agent.result(rung.tier),
    )
    for kind, timing in TIMED.items():
        if timing.record_field and TURN_KINDS[kind].is_assigned(rung.tier.profile):
            getattr(result, timing.record_field).CopyFrom(_latency(rung, kind))
    return result


def _backend_memory_bytes(rung: Rung) -> float | None:
    """Return the memory after the first cold turn. Later readings depend on how long the tier was under load."""
    first = next((sample for sample in rung.tier.samples(COLD) if completed(sample)), None)
    return measured(first.reading, "backend_memory_bytes") if first else None


def _worst(verdicts: Sequence[Verdict.ValueType]) -> Verdict.ValueType:
    return min(verdicts, key=_WORST_FIRST.index)


def _gate_result(rung: Rung, check: Check) -> GateResult:
    result = GateResult(
        gate=check.gate.name,
        stops_cold=Climb.COLD in check.gate.stops,
        stops_warm=Climb.WARM in check.gate.stops,
        code=check.finding.code,
    )
    if check.finding.verdict == INCONCLUSIVE and not check.finding.code and not _is_needed(rung, check):
        result.verdict = NOT_RUN
        result.sentence = "This was not checked, because another gate had already decided the tier."
    else:
        result.verdict = check.finding.verdict
        result.sentence = " ".join(sentences_of(rung, check))
    return result


def _is_needed(rung: Rung, check: Check) -> bool:
    """Return whether a gate still matters: some climb that it can stop has not ended."""
    return any(not rung.is_settled(climb) for climb in rung.climbs if climb in check.gate.stops)


def sentences_of(rung: Rung, check: Check) -> list[str]:
    """Return a gate's sentence, and after it one for each known cause of missing evidence."""
    finding = check.finding
    sentences = [finding.sentence]
    if finding.cause:
        sentences.append(finding.cause)
    tries = fruitless_tries(rung.tier, finding.need) if finding.need else []
    last_error = tries[-1].error if tries else None
    if last_error and last_error.message not in " ".join(sentences):
        sentences.append(f"The last try ended: {last_error.message}.")
    return sentences


def _latency(rung: Rung, kind: Kind) -> Latency:
    climb = TIMED[kind].climb
    turns = rung.tier.scored(kind)
    latency = Latency(
        verdict=rung.verdict(climb),
        first_output_ms=_figure(rung, kind, TimeFigure.FIRST_OUTPUT),
        decode_ms_per_token=_figure(rung, kind, TimeFigure.DECODE),
        turn_ms=_figure(rung, kind, TimeFigure.TURN),
        hits=count_hits(turns),
        misses=count_misses(turns),
        prompt_tokens=median_tokens(turns, "prompt_tokens"),
        completion_tokens=median_tokens(turns, "completion_tokens"),
    )
    if kind == CONFIRMED_BY[climb] and latency.verdict == PASS:
        latency.confirmed = rung.confirmed(climb)
        latency.confidence = rung.tier.rule(kind).confidence(latency.misses)
    return latency


def _figure(rung: Rung, kind: Kind, figure: TimeFigure) -> Percentiles:
    """Return a figure's percentiles, with its deviation and its bound where it has them."""
    found = percentiles_of(rung.tier.scored(kind), figure)
    if spread := spread_of(rung.tier, kind, figure):
        found.deviation = spread.deviation
    for check in rung.checks:
        bound = check.finding.bound
        if bound and (bound.kind, bound.figure) == (kind, figure):
            found.p95_bound = bound.p95_ms
    return found
