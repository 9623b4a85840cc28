"""The gate `clamp`: the backend's window holds the tier, and no input or output is lost."""

from collections.abc import Sequence
from typing import NamedTuple

from ctxcert.facts import number_of
from ctxcert.messages import measured
from ctxcert.text.units import format_tokens
from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.traits import traits_of
from ctxcert.v1.sample_pb2 import ENDING_LENGTH, ERROR_KIND_OVERFLOW, Sample
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS
from ctxcert_aggregator.judge.samples.turns import FULL_OUTPUT, completed, fills, input_was_cut, is_badly_sized
from ctxcert_aggregator.judge.tier import Finding, Tier
from ctxcert_aggregator.policy.profiles import has_several_users, users_of


class _Loss(NamedTuple):
    problem: str
    figures: str


def check(tier: Tier) -> Finding:
    samples = tier.samples()
    narrow_window = _narrow_window(tier)
    loss = tier.remembered("first loss", lambda: _first_loss(samples))
    if loss and narrow_window:
        return _failure(tier, f"{narrow_window}, and {loss.figures}", loss.problem)
    if loss:
        return _failure(tier, loss.figures, loss.problem)
    if narrow_window:
        return _failure(tier, narrow_window)
    for sample in samples:
        if completed(sample) and fills(sample):
            figures = f"{sample.prompt_tokens} prompt and {sample.output_cap_tokens} output tokens"
            return Finding(PASS, f"The backend took {figures}, and dropped none.")
    if any(sample.tokens_estimated for sample in samples):
        sentence = "The backend counts no tokens, so nothing shows that the tier was filled; make it report usage."
        return Finding(INCONCLUSIVE, sentence)
    return Finding(INCONCLUSIVE, "No turn filled the tier by the backend's count.")


def _failure(tier: Tier, cause: str, problem: str = "") -> Finding:
    return Finding(FAIL, f"{cause[0].upper()}{cause[1:]}; {_advice(tier)}.", problem=problem)


def _advice(tier: Tier) -> str:
    trained = number_of(tier.cell.facts, "trained_tokens")
    if trained and trained < tier.tokens:
        return f"the model was trained for {format_tokens(int(trained))}"
    users = users_of(tier.profile)
    if users > 1:
        return f"{users} users need a window of {tier.tokens} tokens each, and {users * tier.tokens} in all"
    return traits_of(tier.cell).how_to_widen or "raise the server's context length"


def _narrow_window(tier: Tier) -> str | None:
    """Say so if the cell's window, or that of any turn, is too small for the tier."""
    windows = [sample.window_tokens for sample in tier.samples() if sample.HasField("window_tokens")]
    if configured := number_of(tier.cell.facts, "window_tokens"):
        windows.append(int(configured))
    if not windows or min(windows) >= tier.tokens - RESERVE_TOKENS:
        return None
    slots = number_of(tier.cell.facts, "slots") or 1
    if slots > 1 and has_several_users(tier.profile) and traits_of(tier.cell).kv_per_slot:
        return f"the window is split among {slots:.0f} slots, and each has only {min(windows)} tokens"
    whose = f"each of the {slots:.0f} slots has" if slots > 1 else "the backend gives"
    return f"the tier needs a window of {tier.tokens} tokens but {whose} {min(windows)}"


def _first_loss(samples: Sequence[Sample]) -> _Loss | None:
    for sample in samples:
        if loss := _loss(sample):
            return loss
    return None


def _loss(sample: Sample) -> _Loss | None:
    """Say what a turn lost of its input or its output, if anything."""
    prompt = measured(sample, "prompt_tokens")
    if is_badly_sized(sample):
        return None
    if sample.error.kind == ERROR_KIND_OVERFLOW:
        return _Loss("the server refused the prompt as too long", f"the input overflowed: {sample.error.message}")
    if not completed(sample) or prompt is None:
        return None

    if input_was_cut(sample):
        dropped = f"{sample.sent_tokens - prompt:.0f} of {sample.sent_tokens} prompt tokens"
        return _Loss("the server cut the prompt", f"{dropped} were dropped without an error")
    output = measured(sample, "completion_tokens")
    if sample.ending == ENDING_LENGTH and output is not None and output < FULL_OUTPUT * sample.output_cap_tokens:
        cut = f"the output was cut at {output:.0f} of {sample.output_cap_tokens} tokens"
        return _Loss("the server cut the answer", cut)
    return None
