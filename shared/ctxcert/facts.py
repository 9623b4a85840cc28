"""The facts that describe a cell: their names and types, and the id that they hash to."""

import difflib
import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ctxcert.errors import ConfigError
from ctxcert.text.units import parse_tokens
from ctxcert.v1.cell_pb2 import Cell
from ctxcert.v1.fact_pb2 import FACT_SOURCE_OPERATOR, Fact, FactSource

Facts = dict[str, Fact]

# Raise this when the set of identifying facts, or the way they are hashed, changes.
CELL_ID_VERSION = 1


@dataclass(frozen=True)
class FactSpec:
    kind: type[str] | type[int] | type[float] = str
    required: bool = False  # no certified_context without it
    identifies: bool = True  # part of the cell's id
    declarable: bool = True  # the operator may supply it
    choices: tuple[str, ...] = ()


FACTS = {
    "device_kind": FactSpec(required=True, choices=("cpu", "gpu", "appliance")),
    "accelerator_model": FactSpec(required=True),
    "accelerator_count": FactSpec(int, required=True),
    "memory_bytes": FactSpec(int, required=True),
    "memory_bandwidth_gb_s": FactSpec(float, required=True, identifies=False),
    "memory_bus_bits": FactSpec(int, identifies=False),
    "memory_type": FactSpec(identifies=False),
    "interconnect": FactSpec(required=True),
    "driver_version": FactSpec(required=True),
    "runtime_version": FactSpec(),
    "backend": FactSpec(declarable=False),
    "backend_version": FactSpec(required=True),
    "backend_settings": FactSpec(),
    "window_tokens": FactSpec(int),
    "slots": FactSpec(int),
    "kv_precision": FactSpec(required=True),
    "offload": FactSpec(choices=("none", "partial", "full")),
    "speculative": FactSpec(choices=("off", "on")),
    "model_name": FactSpec(declarable=False),
    "model_family": FactSpec(required=True),
    "quantization": FactSpec(required=True),
    "model_digest": FactSpec(required=True),
    "trained_tokens": FactSpec(int, identifies=False),
    "template_digest": FactSpec(),
    "contenox_version": FactSpec(declarable=False),
    "chain_digest": FactSpec(declarable=False),
    "context_digest": FactSpec(declarable=False),
    "probe_digest": FactSpec(declarable=False),
}


def known(source: FactSource.ValueType, **values: str | float | None) -> Facts:
    """Facts from one source. A value that is None, empty or 0 is unknown, and left out."""
    return {
        name: Fact(text=value, source=source) if isinstance(value, str) else Fact(number=value, source=source)
        for name, value in values.items()
        if value
    }


def text_of(facts: Mapping[str, Fact], name: str) -> str | None:
    return facts[name].text if name in facts else None


def number_of(facts: Mapping[str, Fact], name: str) -> float | None:
    return facts[name].number if name in facts else None


def value_of(fact: Fact) -> str | float:
    if fact.HasField("text"):
        return fact.text
    return int(fact.number) if fact.number.is_integer() else fact.number


def declare(name: str, text: str) -> Fact:
    """Check and type a fact that the operator gives as text."""
    spec = FACTS.get(name)
    if spec is None or not spec.declarable:
        names = [other for other, candidate in FACTS.items() if candidate.declarable]
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
        raise ConfigError(f"{name!r} is not a fact that can be declared; the nearest is {nearest!r}")
    text = text.strip()
    if spec.choices and text.lower() not in spec.choices:
        raise ConfigError(f"fact {name} must be one of {', '.join(spec.choices)}, not {text!r}")
    if spec.kind is str:
        if not text:
            raise ConfigError(f"fact {name} has no value")
        return Fact(text=text.lower() if spec.choices else text, source=FACT_SOURCE_OPERATOR)
    try:
        number = parse_tokens(text) if name.endswith("_tokens") else float(spec.kind(text))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        wanted = "whole number" if spec.kind is int else "number"
        raise ConfigError(f"fact {name} must be a {wanted} above 0, not {text!r}")
    return Fact(number=number, source=FACT_SOURCE_OPERATOR)


def digest(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def _identity(cell: Cell) -> dict[str, str | float]:
    """Who vouches for a fact is left out: the same values are the same cell."""
    return {name: value_of(fact) for name, fact in cell.facts.items() if FACTS[name].identifies}


def changed_facts(before: Cell, after: Cell) -> list[str]:
    return sorted({name for name, _ in _identity(before).items() ^ _identity(after).items()})


def only_versions_differ(before: Cell, after: Cell) -> bool:
    changed = changed_facts(before, after)
    return bool(changed) and all(name.endswith("_version") for name in changed)


def offering(facts: Mapping[str, Fact]) -> tuple[str | None, ...]:
    """What stays the same when a cell is upgraded or set up differently."""
    return tuple(text_of(facts, name) for name in ("backend", "model_name", "model_digest"))


def cell_id(cell: Cell) -> str:
    text = json.dumps([cell.result_class, _identity(cell)], sort_keys=True)
    return f"c{CELL_ID_VERSION}-{hashlib.sha256(text.encode()).hexdigest()[:24]}"
