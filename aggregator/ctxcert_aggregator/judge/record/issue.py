"""Writing the evidence up as a record."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from ctxcert import __version__
from ctxcert.messages import label
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import LEVEL_FULL
from ctxcert.v1.record_pb2 import GateResult, Latency, Provenance, Record, TierResult
from ctxcert_aggregator.judge import device_checks
from ctxcert_aggregator.judge.attempts import interruption, tries_of
from ctxcert_aggregator.judge.evidence import (
    FAIL,
    INCONCLUSIVE,
    NOT_RUN,
    PASS,
    Check,
    Climb,
    Evidence,
    disturbance,
)
from ctxcert_aggregator.judge.gates import capacity, latency, quality
from ctxcert_aggregator.judge.ladder import CLIMBS, KIND_OF, Rung, climb_ladder
from ctxcert_aggregator.judge.record import sentences, slopes
from ctxcert_aggregator.judge.record.hardware_class import cell_reading, hardware_class
from ctxcert_aggregator.judge.turns import score_turns

# Raise this whenever the same evidence could get another verdict.
JUDGE_VERSION = 1
LIFETIME = timedelta(days=30)


def issue_record(evidence: Evidence, node: str, now: datetime) -> Record:
    """Everything but the sequence number, which is the store's."""
    profile, ladder = evidence.profile, climb_ladder(evidence)
    rungs = {rung.tokens: rung for rung in ladder.rungs}
    confirmed = evidence.level == LEVEL_FULL
    loads = list({turn.load_ms for turn in evidence.samples if turn.HasField("load_ms")})  # one load may be told twice
    record = Record(
        node=node,
        cell=evidence.cell,
        latency_tier=profile.name,
        result_class=evidence.cell.result_class,
        level=evidence.level,
        output_tokens=profile.workload.output_tokens,
        concurrency=1,
        fits_context=_fits_context(evidence),
        cold_context=ladder.highest(Climb.COLD, confirmed),
        warm_context=ladder.highest(Climb.WARM, confirmed),
        screened_context=min(map(ladder.highest, CLIMBS)),
        reservations=sentences.reservations(evidence, ladder),
        interruption=interruption(evidence),
        tiers=[_tier_result(evidence, rungs.get(tier) or Rung(tier, {}, [])) for tier in profile.tiers],
        short_context_quality=quality.report(evidence, evidence.short_context),
        reuse_slope=[row for tier in rungs for row in slopes.reuse(evidence, tier)],
        load_ms=latency.percentiles(loads),
        remarks=[*device_checks.remarks(evidence.cell, evidence.samples), *sentences.one_shot_failure(evidence)],
        hardware_class=hardware_class(evidence.cell) or "",
        profile=profile,
        provenance=_provenance(evidence),
    )
    served = min(record.cold_context, record.warm_context)
    if record.reservations:
        record.provisional_context = served
    else:
        record.certified_context = served
    record.cell_reading = cell_reading(record.fits_context, served) or ""
    record.growth_slope.extend(slopes.growth(record.tiers))
    record.confidence = sentences.confidence(record)
    record.summary = sentences.summary(record)
    record.issued_at.FromDatetime(now)
    oldest = record.provenance.measured_from.ToDatetime(UTC) if evidence.samples else now
    record.expires_at.FromDatetime(min(oldest, now) + LIFETIME)
    return record


def _fits_context(evidence: Evidence) -> int:
    highest = 0
    for tier in evidence.profile.tiers:
        verdict = capacity.fit(evidence, tier).verdict
        if verdict == FAIL:
            break
        highest = tier if verdict == PASS else highest
    return highest


def _tier_result(evidence: Evidence, rung: Rung) -> TierResult:
    if not rung.rules:
        return TierResult(
            tokens=rung.tokens, verdict=NOT_RUN, cold=Latency(verdict=NOT_RUN), warm=Latency(verdict=NOT_RUN)
        )
    samples = evidence.at(rung.tokens)
    verdicts = {rung.verdict(climb) for climb in CLIMBS}
    return TierResult(
        tokens=rung.tokens,
        verdict=next(verdict for verdict in (FAIL, INCONCLUSIVE, NOT_RUN, PASS) if verdict in verdicts),
        failed_gates=dict.fromkeys(check.gate for check in rung.checks if check.verdict == FAIL),
        gates=_gate_results(evidence, rung),
        cold=_latency(evidence, rung, Climb.COLD, pb.TURN_KIND_COLD),
        warm=_latency(evidence, rung, Climb.WARM, pb.TURN_KIND_WARM),
        history=_latency(evidence, rung, Climb.WARM, pb.TURN_KIND_HISTORY),
        quality=quality.report(evidence, samples),
        set_aside=sum(bool(disturbance(turn)) for turn in samples),
        errors=Counter(label(pb.ErrorKind, turn.error.kind) for turn in samples if turn.HasField("error")),
    )


def _gate_results(evidence: Evidence, rung: Rung) -> Iterator[GateResult]:
    for check in rung.checks:
        verdict, sentence = check.verdict, check.sentence
        if verdict == INCONCLUSIVE and all(rung.verdict(climb) == FAIL for climb in rung.rules if check.stops & climb):
            verdict, sentence = NOT_RUN, "Not needed, since another gate had failed."
        elif cause := _cause(evidence, rung, check):
            sentence += f" The last try ended: {cause}."
        yield GateResult(
            gate=check.gate,
            verdict=verdict,
            sentence=sentence,
            stops_cold=Climb.COLD in check.stops,
            stops_warm=Climb.WARM in check.stops,
        )


def _cause(evidence: Evidence, rung: Rung, check: Check) -> str | None:
    tries = tries_of(evidence, rung.tokens, check.need) if check.need else []
    error = tries[-1].error if tries else None
    return error.message if error and error.message not in check.sentence else None


def _latency(evidence: Evidence, rung: Rung, climb: Climb, kind: pb.TurnKind.ValueType) -> Latency:
    turns = score_turns(evidence, rung.tokens, kind)
    hits, misses = latency.tally(turns)
    counted = kind == KIND_OF[climb] and rung.verdict(climb) == PASS
    return Latency(
        verdict=rung.verdict(climb),
        confirmed=counted and rung.confirmed(climb),
        first_output_ms=latency.spread(turns, "first_output"),
        decode_ms_per_token=latency.spread(turns, "decode"),
        turn_ms=latency.spread(turns, "turn"),
        hits=hits,
        misses=misses,
        confidence=rung.rules[climb].confidence(misses) if counted else None,
    )


def _provenance(evidence: Evidence) -> Provenance:
    times = sorted((turn.started_at for turn in evidence.samples), key=lambda time: time.ToNanoseconds())
    return Provenance(
        ctxcert_version=__version__,
        judge_version=JUDGE_VERSION,
        run_ids=[past.run.id for past in evidence.runs],
        sample_ids=[f"{turn.run_id}/{turn.index}" for turn in evidence.samples],
        measured_from=times[0] if times else None,
        measured_until=times[-1] if times else None,
    )
