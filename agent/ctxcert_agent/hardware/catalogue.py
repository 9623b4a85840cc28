"""Published figures for what drivers do not tell, matched on name and memory size together."""

import difflib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from ctxcert.errors import ConfigError
from ctxcert.facts import Facts, known, number_of, text_of
from ctxcert.text.toml import Section, load_toml
from ctxcert.v1.fact_pb2 import FACT_SOURCE_CATALOGUE, FACT_SOURCE_DRIVER, FACT_SOURCE_OPERATOR

# What a driver reports, as a share of the nominal size. ECC takes 6%, and a kernel its own part of RAM.
_SIZE_RANGE = (0.89, 1.03)
_FIGURES = ("memory_type", "memory_bus_bits", "memory_bandwidth_gb_s")
_FILLER_WORDS = re.compile(r"nvidia|geforce|tesla|amd|radeon|instinct|intel|graphics|apple|oam")

_PciId = Annotated[str, Field(pattern=r"^[0-9a-f]{4}:[0-9a-f]{4}(:[0-9a-f]{2})?$")]


class Entry(Section):
    name: Annotated[str, Field(pattern=r"\w")]
    pci_ids: list[_PciId] = Field(default_factory=list)
    memory_gb: list[PositiveFloat] = Field(default_factory=list)  # as on the box; empty matches any size
    gpu_cores: PositiveInt | None = None
    memory_type: str | None = None
    memory_bus_bits: PositiveInt | None = None
    memory_bandwidth_gb_s: PositiveFloat | None = None
    source: str = ""
    unchecked: list[str] = Field(default_factory=list)


class _File(Section):
    devices: list[Entry]


@dataclass(frozen=True)
class Catalogue:
    built_in: Sequence[Entry]
    operator: Sequence[Entry] = ()

    def variants(self, facts: Facts) -> list[Entry]:
        """Every entry for this product, of whatever size."""
        return [entry for entry in (*self.operator, *self.built_in) if _is_product(entry, facts)]

    def is_unified(self, facts: Facts) -> bool:
        return any("unified" in (entry.memory_type or "") for entry in self.variants(facts))

    def only_size(self, facts: Facts) -> Facts:
        """The memory size, for a product that comes in one size only."""
        sizes = {size for entry in self.variants(facts) for size in entry.memory_gb}
        return known(FACT_SOURCE_CATALOGUE, memory_bytes=sizes.pop() * 2**30 if len(sizes) == 1 else None)

    def complete(self, facts: Facts) -> Facts:
        """The built-in entries only fill gaps. The operator's yield to nothing but the driver itself."""
        published = known(FACT_SOURCE_CATALOGUE, **_agreed(_matches(self.built_in, facts)))
        declared = known(FACT_SOURCE_OPERATOR, **_agreed(_matches(self.operator, facts)))
        read = {name: fact for name, fact in facts.items() if fact.source == FACT_SOURCE_DRIVER}
        return published | facts | declared | read

    def named(self, text: str) -> Facts:
        """The device that a user means by a name such as `rtx 4090` or `M4 Max 128GB`."""
        entries = [*self.operator, *self.built_in]
        name, size_gb = text, None
        found = _called(entries, name)
        if not found and (sized := re.fullmatch(r"(.+?)[\s:,]+(\d{1,4}) ?gi?b", text.strip(), re.IGNORECASE)):
            name, size_gb = sized[1], float(sized[2])
            found = _called(entries, name)
        names = sorted({" ".join(_words(entry.name)): entry.name for entry in found}.values())
        if not names:
            by_words = {" ".join(_words(entry.name)): entry.name for entry in entries}
            nearest = difflib.get_close_matches(" ".join(_words(name)), by_words, n=1, cutoff=0)[0]
            raise ConfigError(f"the catalogue has no {text!r}; the nearest is {by_words[nearest]!r}")
        if len(names) > 1:
            raise ConfigError(f"{text!r} could be any of: {', '.join(names)}")
        sizes = sorted({size for entry in found for size in entry.memory_gb})
        if size_gb is None and len(sizes) == 1:
            size_gb = sizes[0]
        if not size_gb or (sizes and size_gb not in sizes):
            choices = f" ({', '.join(f'{size:g}' for size in sizes)} GB)" if sizes else ""
            example = f"{names[0]} {sizes[-1] if sizes else 64:g}GB"
            raise ConfigError(f"give one of the memory sizes of {names[0]}{choices}, as in {example!r}")
        source = FACT_SOURCE_OPERATOR if found[0] in self.operator else FACT_SOURCE_CATALOGUE
        facts = known(source, device_kind="gpu", accelerator_model=names[0], memory_bytes=size_gb * 2**30)
        # Of variants that share name and size, the fastest keeps the speed an upper limit.
        variants = sorted(_matches(self.built_in, facts), key=lambda entry: entry.memory_bandwidth_gb_s or 0)
        return Catalogue(variants[-1:], self.operator).complete(facts)


@functools.cache
def _built_in() -> list[Entry]:
    return load_toml(Path(__file__).with_name("catalogue.toml"), _File).devices


def load(operator_file: Path | None = None) -> Catalogue:
    return Catalogue(_built_in(), load_toml(operator_file, _File).devices if operator_file else ())


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", " ", name.lower()))
    return [word for word in words if not _FILLER_WORDS.fullmatch(word)]


def _called(entries: Sequence[Entry], name: str) -> list[Entry]:
    """By the whole name, or else its end (`4090`), or else any of its words (`H100`)."""
    wanted = _words(name)
    if not wanted:
        return []
    return (
        [entry for entry in entries if "".join(_words(entry.name)) == "".join(wanted)]
        or [entry for entry in entries if _words(entry.name)[-len(wanted) :] == wanted]
        or [entry for entry in entries if set(wanted) <= set(_words(entry.name))]
    )


def _is_product(entry: Entry, facts: Facts) -> bool:
    name, pci_id = text_of(facts, "accelerator_model"), text_of(facts, "pci_id") or ""
    return (name is not None and _words(name) == _words(entry.name)) or (
        "virtual" not in facts and any(map(pci_id.startswith, entry.pci_ids))  # a vGPU has its parent's id
    )


def _matches(entries: Sequence[Entry], facts: Facts) -> list[Entry]:
    size_gib = (number_of(facts, "memory_bytes") or 0) / 2**30
    cores, clock_mhz = number_of(facts, "gpu_cores"), number_of(facts, "memory_clock_mhz")
    low, high = _SIZE_RANGE
    matches = [
        entry
        for entry in entries
        if _is_product(entry, facts)
        and (not entry.memory_gb or any(low <= size_gib / size <= high for size in entry.memory_gb))
        and not (cores and entry.gpu_cores and cores != entry.gpu_cores)
    ]
    # Some products come with two kinds of memory of one size, and only the clock tells them apart.
    by_clock = [
        entry
        for entry in matches
        if clock_mhz
        and entry.memory_bus_bits
        and entry.memory_bandwidth_gb_s
        and abs(clock_mhz * entry.memory_bus_bits / 4000 / entry.memory_bandwidth_gb_s - 1) < 0.02
    ]
    return by_clock or matches


def _agreed(entries: Sequence[Entry]) -> dict[str, str | float | None]:
    """A figure on which the candidates differ stays unknown."""
    values = {key: {getattr(entry, key) for entry in entries} for key in _FIGURES}
    values["accelerator_model"] = {entry.name for entry in entries}
    return {key: choices.pop() for key, choices in values.items() if len(choices) == 1}
