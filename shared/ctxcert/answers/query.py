"""What a reader's query asks for, and which answers fit it."""

import difflib
import re
from collections.abc import Mapping, Sequence

from ctxcert.errors import ConfigError
from ctxcert.facts import FACTS, value_of
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2 import Query
from ctxcert.v1.fact_pb2 import Fact


def wanted_facts(query: Query) -> dict[str, str]:
    """Return all the facts that a query asks for, by name. Raise ConfigError if the query is malformed."""
    for name in query.facts:
        if name not in FACTS:
            nearest = difflib.get_close_matches(name, FACTS, n=1, cutoff=0)[0]
            raise ConfigError(f"{name[:64]!r} is not a fact", f"the nearest is {nearest!r}")
    wanted = dict(query.facts)
    own_fields = {"model_digest": query.model_digest, "model_name": query.model, "backend": query.backend}
    for name, value in own_fields.items():
        if not value:
            continue
        if name in wanted:
            raise ConfigError(f"{name} is given twice", "leave it out of the facts")
        wanted[name] = value
    if "model_digest" in wanted:
        wanted["model_digest"] = _normal_digest(wanted["model_digest"])
        if not re.fullmatch(r"sha256:[0-9a-f]+", wanted["model_digest"]):
            raise ConfigError("model_digest must be the SHA-256 of the weights, in hex")
    return wanted


def unmet(facts: Mapping[str, Fact], wanted: Mapping[str, str]) -> list[str]:
    """Return the names of the wanted facts that are different here, or unknown."""
    return sorted(name for name, text in wanted.items() if not _has_fact(facts, name, text))


def matching(answers: Sequence[Answer], latency_tier: str, wanted: Mapping[str, str]) -> list[Answer]:
    """Return the answers of this profile that have all the wanted facts. An empty profile means any."""
    return [
        answer for answer in answers if latency_tier in ("", answer.latency_tier) and not unmet(answer.facts, wanted)
    ]


def _has_fact(facts: Mapping[str, Fact], name: str, text: str) -> bool:
    if name not in facts:
        return False
    if name == "model_digest":
        return _normal_digest(facts[name].text) == _normal_digest(text)
    return str(value_of(facts[name])) == text


def _normal_digest(digest: str) -> str:
    return "sha256:" + digest.strip().lower().removeprefix("sha256:")
