"""Facts to plant in the code, and the questions about them.

A document has twelve constants in six pairs of look-alike names, spread from its first line to its last.
Each is also given a second name half a document away, for the two-step question.
"""

import itertools
import json
import random
import re
from dataclasses import dataclass

from ctxcert.facts import digest
from ctxcert.v1.sample_pb2 import PROBE_KIND_LOOKUP, PROBE_KIND_TWO_STEP, ProbeKind

# Raise this with any change to the workload that could move a score or a time. It changes every cell's id.
VERSION = 1
FACTS_PER_DOCUMENT = 12

# Small models look up ordinary names far better than invented ones, and the probes are to measure depth.
_PAIRS = (
    ("MAX_RETRIES", "MAX_UPLOADS"),
    ("BATCH_LIMIT", "BATCH_OFFSET"),
    ("CACHE_TTL", "CACHE_SLOTS"),
    ("SERVER_PORT", "SERVER_THREADS"),
    ("QUEUE_DEPTH", "QUEUE_DELAY"),
    ("WORKER_COUNT", "WORKER_MEMORY"),
    ("BUILD_NUMBER", "BUILD_TIMEOUT"),
    ("ERROR_CODE", "ERROR_BUDGET"),
    ("PAGE_WIDTH", "PAGE_HEIGHT"),
    ("SCHEMA_VERSION", "SCHEMA_FIELDS"),
    ("DISK_QUOTA", "DISK_BLOCKS"),
    ("FRAME_RATE", "FRAME_BUFFER"),
)
_ALIASES = [
    "PRIMARY",
    "FALLBACK",
    "INITIAL",
    "CURRENT",
    "ACTIVE",
    "TARGET",
    "DEFAULT",
    "BACKUP",
    "NOMINAL",
    "PREFERRED",
    "UPPER",
    "LOWER",
]
_DEFINITION = re.compile(rf"\b({'|'.join([*itertools.chain(*_PAIRS), *_ALIASES])})\b[^=]{{0,20}}(=|:|\s\d)")
_QUESTIONS = {
    PROBE_KIND_LOOKUP: "What is the value of {0.name}? Reply with the number only.",
    PROBE_KIND_TWO_STEP: "What is the numeric value of {0.alias}? Reply with the number only.",
}


@dataclass(frozen=True)
class Planted:
    name: str
    alias: str
    value: int
    edited_value: int  # stands nowhere in the document
    depth: float

    def question(self, kind: ProbeKind.ValueType) -> str:
        return _QUESTIONS[kind].format(self)

    def edit(self, body: str) -> str:
        return body.replace(f"{self.name} = {self.value}\n", f"{self.name} = {self.edited_value}\n")


def choose_facts(seed: str) -> list[Planted]:
    rng = random.Random(seed)
    names = [name for pair in rng.sample(_PAIRS, FACTS_PER_DOCUMENT // 2) for name in pair]
    rng.shuffle(names)
    aliases = rng.sample(_ALIASES, FACTS_PER_DOCUMENT)
    values = rng.sample(range(1000, 10_000), 2 * FACTS_PER_DOCUMENT)
    return [
        Planted(name, aliases[i], values[i], values[-1 - i], i / (FACTS_PER_DOCUMENT - 1))
        for i, name in enumerate(names)
    ]


def passages(facts: list[Planted]) -> list[str]:
    """The text to put at each fact's depth."""
    opposite = facts[len(facts) // 2 :] + facts[: len(facts) // 2]
    return [
        f"{fact.name} = {fact.value}\n\n{other.alias} = {other.name}\n\n"
        for fact, other in zip(facts, opposite, strict=True)
    ]


def number_in(answer: str) -> int | None:
    """The first four-digit number, so that listing every value earns nothing. `1,234` counts."""
    match = re.search(r"(?<![\d,])([1-9]),?(\d{3})(?!,?\d{3}\b|\d)", answer)
    return int(match[1] + match[2]) if match else None


def defines_a_probe_name(line: str) -> bool:
    return bool(_DEFINITION.search(line))


def probe_digest() -> str:
    return digest(json.dumps([VERSION, _PAIRS, _ALIASES, list(_QUESTIONS.values())]))
