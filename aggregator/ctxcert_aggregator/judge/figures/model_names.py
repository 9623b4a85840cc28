"""Whether the names in a backend's chunks show that another model answered.

A name that differs from the one asked for is no evidence in itself: servers answer with a file, a path, an alias or a
snapshot. Evidence is a name that has changed since the first turn, or one that states another family or size.
"""

import functools
import re
from collections.abc import Sequence

from ctxcert.facts import text_of
from ctxcert.v1.sample_pb2 import Sample
from ctxcert_aggregator.judge.tier import Tier

# A tag, a file's extension and shard, or a snapshot's date.
_ENDING = re.compile(r"(:latest|(-\d+-of-\d+)?\.gguf|[-@](\d{4}-\d\d-\d\d|\d{8}))$")
_BILLIONS = re.compile(r"(?<![a-z\d.])(\d+(?:\.\d+)?)b(?![a-z\d])")
_SIZE_TOLERANCE = 1.25  # names round the size, and not all in the same way
_OPEN_FAMILIES = {
    "deepseek": "deepseek",
    "gemma": "gemma",
    "glm": "glm",
    "gpt-oss": "gpt-oss",
    "granite": "granite",
    "llama": r"llama(?![-_. ]?(cpp|server|swap|file))",
    "mistral": "(mis|mix|minis|codes|devs|magis)tral",
    "phi": r"phi-?\d",
    "qwen": "qwen|qwq",
    "smollm": "smollm",
}
# Operators give these names to local models, for clients that know no others. So they count only in an answer.
_HOSTED_FAMILIES = {"claude": "claude", "gemini": "gemini", "gpt": r"gpt-?[45]"}


def other_model(tier: Tier) -> str | None:
    """Return a sentence that names the model which answered in place of the cell's, or None if no name shows one."""
    asked = text_of(tier.cell.facts, "model_name") or ""
    first_names = tier.remembered_for_all("first names", lambda: _first_names(tier.evidence.samples))
    if not first_names:
        return None  # no turn names a model
    known = {_plain(name) for name in [asked, *first_names]}
    advice = "look for a fallback or a routing rule in a proxy in front of the backend"
    # Every tier is held to the short-context turns, so those have to be this model's too.
    samples = [*tier.samples(), *tier.evidence.short_context]
    for name in dict.fromkeys(name for sample in samples for name in sample.named_models):
        if _plain(name) not in known or _contradicts(_plain(name), _plain(asked)):
            count = sum(name in sample.named_models for sample in samples)
            turns = "One turn was" if count == 1 else f"{count} turns were"
            return f"{turns} answered by the model {name}, and not by {asked}; {advice}."
    return None


def _first_names(samples: Sequence[Sample]) -> Sequence[str]:
    return next((sample.named_models for sample in samples if sample.named_models), ())


@functools.lru_cache(maxsize=256)
def _plain(name: str) -> str:
    """Return a name without its folders or provider, and without an ending that leaves the model the same."""
    last_part = re.split(r"[/\\]", name.lower().rstrip("/"))[-1]
    return _ENDING.sub("", last_part)


@functools.lru_cache(maxsize=256)
def _contradicts(named: str, asked: str) -> bool:
    """Return whether both names state a family, or both a size, and none of those agree."""
    asked_families = _families(asked, _OPEN_FAMILIES)
    named_families = _families(named, _OPEN_FAMILIES | _HOSTED_FAMILIES)
    if asked_families and named_families and not asked_families & named_families:
        return True
    asked_sizes = _billions(asked)
    named_sizes = _billions(named)
    pairs = [(one, other) for one in asked_sizes for other in named_sizes]
    return bool(pairs) and all(max(pair) > _SIZE_TOLERANCE * min(pair) for pair in pairs)


def _families(name: str, patterns: dict[str, str]) -> set[str]:
    return {family for family, pattern in patterns.items() if re.search(rf"(?<![a-z])({pattern})", name)}


def _billions(name: str) -> list[float]:
    return [float(size) for size in _BILLIONS.findall(name)]
