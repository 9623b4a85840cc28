"""What one timed turn shows: a hit, a miss, or nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ctxcert.messages import measured
from ctxcert.tiers import tolerance_tokens
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.policy_pb2 import Profile
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.evidence import Evidence, disturbance

FULL_OUTPUT = 0.9
# The history's stable context is short, and a cache that keeps whole blocks loses a larger share of it.
_REUSED_SHARE, _HISTORY_REUSED_SHARE = 0.9, 0.7
_PREFILLED_SHARE = 0.8  # of the new text; its first tokens may match the last turn's by chance
_LEAST_TOKENS_TO_TIME = 8
_CUT_OFF = "a tighter budget had cut the slow turns off"
SHORT_OUTPUT = "the model stopped early; lower output_tokens"


@dataclass(frozen=True)
class Scored:
    sample: Sample
    figures: dict[str, float | None]  # by gate; for a cancelled turn, lower bounds
    missed: tuple[str, ...]
    flaw: str | None  # why it is no hit, though it missed nothing

    @property
    def hit(self) -> bool:
        return not self.missed and not self.flaw


def limits(profile: Profile, kind: pb.TurnKind.ValueType) -> dict[str, float]:
    budget = profile.cold if kind == pb.TURN_KIND_COLD else profile.warm
    return {
        "first_output": budget.first_output_ms,
        "decode": profile.decode_ms_per_token,
        "turn": budget.turn_ms,
    }


def completed(sample: Sample) -> bool:
    return sample.ending in (pb.ENDING_STOP, pb.ENDING_LENGTH)


def fills(sample: Sample) -> bool:
    prompt = measured(sample, "prompt_tokens")
    least = sample.tier_tokens - tolerance_tokens(sample.tier_tokens)
    return prompt is not None and prompt + sample.output_cap_tokens >= least


def cold_prefill_ms(samples: Sequence[Sample]) -> float | None:
    """What a token costs with nothing cached. The fastest turn is taken, which makes reuse hardest to infer."""
    rates = [
        sample.prefill_ms / sample.sent_tokens
        for sample in samples
        if sample.fresh_nonce and sample.kind != pb.TURN_KIND_LOAD and sample.prefill_ms and sample.sent_tokens
    ]
    return min(rates, default=None)


def reused_share(sample: Sample) -> float:
    return _HISTORY_REUSED_SHARE if sample.kind == pb.TURN_KIND_HISTORY else _REUSED_SHARE


def stable_reused(sample: Sample, cold_ms_per_token: float | None) -> bool | None:
    """By the backend's counter, or else from timing. None when neither tells."""
    reused, stable = measured(sample, "reused_tokens"), measured(sample, "stable_tokens")
    prefill_ms, sent = measured(sample, "prefill_ms"), measured(sample, "sent_tokens")
    if reused is not None and stable is not None:
        return reused >= reused_share(sample) * stable
    if prefill_ms is None or cold_ms_per_token is None or not stable or not sent:
        return None
    # A backend may compute the history again and still have reused the stable part.
    allowed = sent - stable / 2 if sample.kind == pb.TURN_KIND_HISTORY else sent / 2
    return prefill_ms < allowed * cold_ms_per_token


def score_turns(evidence: Evidence, tier: int, kind: pb.TurnKind.ValueType) -> list[Scored]:
    """A miss counts even on a flawed turn, since the flaws only ever make a turn quicker."""
    allowed = limits(evidence.profile, kind)
    cold_rate = cold_prefill_ms(evidence.at(tier))
    scored = []
    for sample in evidence.at(tier, kind):
        if reason := _thrown_out(sample):
            scored.append(Scored(sample, {}, (), reason))
            continue
        figures = _figures(sample)
        missed = tuple(gate for gate, figure in figures.items() if figure is not None and figure > allowed[gate])
        scored.append(Scored(sample, figures, missed, _flaw(evidence.profile, sample, cold_rate)))
    return _without_survivors(evidence, kind, scored)


def _without_survivors(evidence: Evidence, kind: pb.TurnKind.ValueType, scored: list[Scored]) -> list[Scored]:
    """Where a tighter budget cut the slow turns off, the quick ones that it let through are no fair sample."""
    if not any(turn.flaw == _CUT_OFF and not turn.missed for turn in scored):
        return scored
    allowed = limits(evidence.profile, kind)
    fair = set()
    for past in evidence.runs:
        cutoff = past.run.cold_cutoff if kind == pb.TURN_KIND_COLD else past.run.warm_cutoff
        if cutoff.first_output_ms >= allowed["first_output"] and cutoff.turn_ms >= allowed["turn"]:
            fair.add(past.run.id)
    return [turn if turn.sample.run_id in fair else replace(turn, flaw=turn.flaw or _CUT_OFF) for turn in scored]


def _thrown_out(sample: Sample) -> str | None:
    if sample.ending == pb.ENDING_ERROR:
        return sample.error.message or "it ended in an error"
    if sample.kind == pb.TURN_KIND_COLD and (not sample.fresh_nonce or sample.reused_tokens > sample.template_tokens):
        return f"it was not cold: {sample.reused_tokens} tokens came from a cache"
    return disturbance(sample)


def _figures(sample: Sample) -> dict[str, float | None]:
    turn, first = measured(sample, "turn_ms"), measured(sample, "first_output_ms")
    if sample.kind == pb.TURN_KIND_COLD:  # opening the model is part of no budget
        turn, first = (None if ms is None else max(0, ms - sample.load_ms) for ms in (turn, first))
    timeable = sample.completion_tokens >= _LEAST_TOKENS_TO_TIME
    return {
        "first_output": turn if first is None and sample.ending == pb.ENDING_CANCELLED else first,
        "decode": measured(sample, "decode_ms_per_token") if timeable else None,
        "turn": turn,
    }


def _flaw(profile: Profile, sample: Sample, cold_rate: float | None) -> str | None:
    if not completed(sample):
        return _CUT_OFF
    tokens = measured(sample, "completion_tokens")
    if tokens is None or not sample.HasField("prompt_tokens") or sample.tokens_estimated:
        return "the backend gave no token counts; make it report usage in streams"
    is_early_history = sample.kind == pb.TURN_KIND_HISTORY and sample.history_turn < profile.workload.history_turns
    if not fills(sample) and not is_early_history:
        return f"its prompt of {sample.prompt_tokens} tokens did not fill the tier"
    if sample.kind != pb.TURN_KIND_COLD:
        if not stable_reused(sample, cold_rate):
            return "it did not show that the stable context was reused"
        prefilled = measured(sample, "prefilled_tokens")
        if prefilled is not None and prefilled < _PREFILLED_SHARE * sample.new_tokens:
            return "its suffix came from a cache"
    if tokens < FULL_OUTPUT * profile.workload.output_tokens:
        return SHORT_OUTPUT
    if not sample.HasField("first_output_ms") or not sample.HasField("turn_ms"):
        return "the caller saw no output"
    if not sample.HasField("decode_ms_per_token"):
        return "the output came in one piece, so it has no time per token; turn buffering off"
    return None
