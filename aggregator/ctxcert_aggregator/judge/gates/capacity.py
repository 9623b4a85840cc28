"""The gates on what the cell can hold and where: `fit`, `decode_bound`, `fallback` and `clamp`."""

from ctxcert.facts import number_of, text_of
from ctxcert.messages import measured
from ctxcert.text.units import format_bytes, format_ms, format_tokens
from ctxcert.tiers import RESERVE_TOKENS, thought, tolerance_tokens
from ctxcert.v1 import sample_pb2 as pb
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge import device_checks, physics
from ctxcert_aggregator.judge.evidence import FAIL, INCONCLUSIVE, PASS, Check, Evidence
from ctxcert_aggregator.judge.turns import FULL_OUTPUT, completed, fills

_WIDER_WINDOW = {
    "llama-server": "raise --ctx-size or lower --parallel",
    "ollama": "raise OLLAMA_CONTEXT_LENGTH on the server, or num_ctx in the model's Modelfile",
    "vllm": "raise --max-model-len",
    "modeld": "free some memory, raise modeld's memory limit or unset its CONTENOX_LLAMA_CTX",
}
_LESS_MEMORY = "try a smaller quantization or KV precision"


def fit(evidence: Evidence, tier: int) -> Check:
    samples = evidence.at(tier)
    if refused := next((turn for turn in samples if turn.error.kind == pb.ERROR_KIND_OUT_OF_MEMORY), None):
        return Check("fit", FAIL, f"Memory ran out: {refused.error.message}; {_LESS_MEMORY}.")
    if need := physics.memory_need(evidence.cell, tier):
        figures = (
            f"Weights, KV cache and overhead take {format_bytes(need.required_bytes)} of the "
            f"{format_bytes(need.available_bytes)} available, by {'the backend' if need.resolved else 'estimate'}"
        )
        return Check("fit", PASS, f"{figures}.") if need.fits else Check("fit", FAIL, f"{figures}; {_LESS_MEMORY}.")
    if any(completed(turn) and fills(turn) for turn in samples):
        return Check("fit", PASS, "The backend served a turn of this size.")
    return Check("fit", INCONCLUSIVE, "The memory needed is unknown, and no turn of this size was served.")


def decode_bound(evidence: Evidence, tier: int) -> Check | None:
    """None where the bound is not firm enough to rule anything out; the `decode` gate still measures."""
    bound, limit = physics.decode_bound(evidence.cell, tier), evidence.profile.decode_ms_per_token
    if bound is None or not bound.binding:
        return None
    figures = (
        f"Reading {format_bytes(bound.bytes_per_token)} for each token at {bound.bandwidth_gb_s:.0f} GB/s takes "
        f"at least {format_ms(bound.ms_per_token)} against a budget of {format_ms(limit)}"
    )
    if bound.ms_per_token <= limit:
        return Check("decode_bound", PASS, f"{figures}.")
    return Check("decode_bound", FAIL, f"{figures}; try a smaller model or quantization, or a looser profile.")


def fallback(evidence: Evidence, tier: int) -> Check | None:
    """None when nothing can show where the model is. The record is then provisional."""
    cell = evidence.cell
    kind, offload = text_of(cell.facts, "device_kind"), text_of(cell.facts, "offload")
    served = [turn for turn in evidence.at(tier) if completed(turn)]
    shares = [share for turn in served if (share := measured(turn.placement, "accelerator_share")) is not None]
    advice = "check the backend's build, its GPU layer setting and the free device memory"
    if kind == "cpu" and any(shares):
        sentence = (
            f"The backend claims {max(shares):.0%} of the model on an accelerator, but the cell's device is the CPU"
        )
        return Check("fallback", FAIL, f"{sentence}; restart the backend and look in its log for the device it chose.")
    if kind in ("cpu", "appliance"):
        return Check("fallback", PASS, f"The cell's device is the {'CPU' if kind == 'cpu' else 'appliance'}.")
    # Without a named device, a model wholly on the CPU has fallen back from nothing.
    if outside := [share for share in shares if share < 1 and (share > 0 or kind)]:
        return Check("fallback", FAIL, f"Only {min(outside):.0%} of the model is on the accelerator; {advice}.")
    if kind is None:
        return None
    if offload in ("none", "partial"):
        part = "None" if offload == "none" else "Only part"
        return Check("fallback", FAIL, f"{part} of the model is on the accelerator, and all must be; {advice}.")
    for turn in served:
        if by_the_driver := device_checks.driver_fallback(cell, turn):
            return Check("fallback", FAIL, by_the_driver)
    if served and all(device_checks.driver_confirms(cell, turn) for turn in served):
        return Check("fallback", PASS, "The driver shows the weights and the KV cache on the accelerator.")
    if shares or offload == "full":
        source = "backend" if shares else "operator"
        return Check("fallback", PASS, f"The {source} says that all of the model is on the accelerator.")
    return None


def clamp(evidence: Evidence, tier: int) -> Check:
    facts, samples = evidence.cell.facts, evidence.at(tier)
    advice = _WIDER_WINDOW.get(text_of(facts, "backend") or "", "raise the server's context length")
    if (trained := number_of(facts, "trained_tokens")) and trained < tier:
        advice = f"the model was trained for {format_tokens(int(trained))}"
    windows = [turn.window_tokens for turn in samples if turn.HasField("window_tokens")]
    windows += [int(window) for window in [number_of(facts, "window_tokens")] if window]
    causes = [cause for turn in samples if (cause := _lost_input(turn))][:1]
    if windows and min(windows) < tier - RESERVE_TOKENS:
        slots = number_of(facts, "slots") or 1
        whose = f"each of the {slots:.0f} slots has" if slots > 1 else "the backend gives"
        causes.insert(0, f"the tier needs a window of {tier} tokens but {whose} {min(windows)}")
    if causes:
        sentence = ", and ".join(causes)
        return Check("clamp", FAIL, f"{sentence[0].upper()}{sentence[1:]}; {advice}.")
    if filled := next((turn for turn in samples if completed(turn) and fills(turn)), None):
        figures = f"{filled.prompt_tokens} prompt and {filled.output_cap_tokens} output tokens"
        return Check("clamp", PASS, f"The backend took {figures}, and dropped none.")
    if any(turn.tokens_estimated for turn in samples):
        sentence = "The backend counts no tokens, so nothing shows that the tier was filled; make it report usage."
        return Check("clamp", INCONCLUSIVE, sentence)
    return Check("clamp", INCONCLUSIVE, "No turn filled the tier by the backend's count.")


def _lost_input(turn: Sample) -> str | None:
    prompt, sent = measured(turn, "prompt_tokens"), measured(turn, "sent_tokens")
    # A prompt that overshot the tier, or was sized by a guess, is our fault and says nothing of the window.
    if turn.tokens_estimated or (prompt or 0) + turn.output_cap_tokens > turn.tier_tokens:
        return None
    if turn.error.kind == pb.ERROR_KIND_OVERFLOW:
        return f"the input overflowed: {turn.error.message}"
    if not completed(turn) or prompt is None:
        return None
    past_reasoning = (turn.history_turn - 1) * turn.output_cap_tokens if turn.history_turn and thought(turn) else 0
    if sent is not None and prompt < sent - past_reasoning - tolerance_tokens(turn.tier_tokens):
        return f"{sent - prompt:.0f} of {sent:.0f} prompt tokens were dropped without an error"
    output = measured(turn, "completion_tokens")
    if turn.ending == pb.ENDING_LENGTH and output is not None and output < FULL_OUTPUT * turn.output_cap_tokens:
        return f"the output was cut at {output:.0f} of {turn.output_cap_tokens} tokens"
    return None
