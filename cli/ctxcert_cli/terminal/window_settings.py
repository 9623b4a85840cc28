"""The settings that make an unmodified contenox, and its backend, open exactly a certified window."""

import shlex

from ctxcert.facts import number_of, text_of
from ctxcert.text.times import format_moment
from ctxcert.text.units import format_tokens
from ctxcert.tiers import RESERVE_TOKENS
from ctxcert.v1.record_pb2 import Record
from ctxcert_aggregator.report.text import printable

_NEW_CELL = "That makes another cell, which has to be certified again. The chain's limit alone does not."


def settings_for(record: Record) -> str:
    """As lines for a POSIX shell. What has to be done elsewhere is a comment."""
    facts, tokens = record.cell.facts, record.certified_context
    backend, model = text_of(facts, "backend") or "", text_of(facts, "model_name") or ""
    until, contenox = format_moment(record.expires_at), text_of(facts, "contenox_version")
    lines = [
        _note(f"{model} on {backend}: {format_tokens(tokens)} ({record.latency_tier})."),
        _note(f"From certificate {record.sequence}, valid until {until}, through contenox {contenox}."),
        f"contenox config set default-model -- {shlex.quote(printable(model))}",
    ]
    if backend == "modeld":
        return "\n".join([*lines, *_modeld(record)])
    limit = _note(f'In your chain, set "token_limit": {tokens}. contenox applies it to its own estimate of the prompt.')
    return "\n".join([*lines, limit, *_server(record, backend)])


def _modeld(record: Record) -> list[str]:
    lines = [
        _note(f"For contenox, which keeps {RESERVE_TOKENS} tokens back and asks modeld for the rest."),
        _note("Keep it out of modeld's own environment, where it would override every request. OpenVINO ignores it."),
        f"export CONTENOX_LLAMA_CTX={record.certified_context + RESERVE_TOKENS}",
    ]
    if "CONTENOX_LLAMA_CTX" in (text_of(record.cell.facts, "backend_settings") or ""):
        lines.append(_note("This modeld does run with it, and opens that window whatever contenox asks."))
    return lines


def _server(record: Record, backend: str) -> list[str]:
    tokens, window = record.certified_context, number_of(record.cell.facts, "window_tokens")
    slots = int(number_of(record.cell.facts, "slots") or 1)
    if window == tokens:
        return [_note(f"{backend} opens exactly this window already. Leave its settings as they are.")]
    how = {
        "llama-server": f"start it with --ctx-size {tokens * slots} --parallel {slots}",
        "vllm": f"start it with --max-model-len {tokens}",
        "ollama": f"start it with OLLAMA_CONTEXT_LENGTH={tokens}, and set no num_ctx in the Modelfile",
    }.get(backend, f"set its window to {tokens} tokens")
    now = f"opens {window:.0f} tokens" if window else "chooses its own window"
    return [_note(f"{backend} {now}. For exactly {tokens}, {how}."), _note(_NEW_CELL)]


def _note(text: str) -> str:
    """A line break in a model's name would end the comment, and run the rest."""
    return f"# {printable(text)}"
