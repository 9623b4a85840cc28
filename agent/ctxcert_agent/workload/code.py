"""Seeded Python source. It has no capitalised names and no four-digit numbers, which belong to the probes."""

import random
from collections.abc import Iterator

_VERBS = [
    "load",
    "merge",
    "scale",
    "filter",
    "count",
    "check",
    "split",
    "rank",
    "pack",
    "trim",
    "parse",
    "sort",
    "group",
    "clean",
    "shift",
    "match",
]
_NOUNS = [
    "rows",
    "users",
    "events",
    "files",
    "tokens",
    "frames",
    "nodes",
    "pages",
    "items",
    "scores",
    "labels",
    "jobs",
    "paths",
    "keys",
    "edges",
    "lines",
    "points",
    "tasks",
    "words",
    "cells",
]
_BODIES = (
    "    return [x * {n} for x in {a} if x > {b}]\n",
    "    total = {n}\n    for x in {a}:\n        total += x % {b}\n    return total\n",
    "    if len({a}) < {n}:\n        return None\n    return sorted({a})[:{b}]\n",
    "    seen = set({a})\n    return [x for x in {b} if x not in seen][:{n}]\n",
    "    while {a} and {b} > {n}:\n        {b} -= {a}.pop()\n    return {b}\n",
    "    try:\n        return {a}[{b}]\n    except KeyError:\n        return {n}\n",
    "    pairs = zip({a}, {b})\n    return sum(x * y for x, y in pairs) / {n}\n",
    "    best = max({a}, default={n})\n    return min(best, {b})\n",
)


def functions(seed: str) -> Iterator[str]:
    """Yield small functions without end, each followed by a blank line."""
    rng = random.Random(seed)
    while True:
        first, second = rng.sample(_NOUNS, 2)
        body = rng.choice(_BODIES).format(a=first, b=second, n=rng.randint(2, 99))
        verb = rng.choice(_VERBS)
        yield f"def {verb}_{first}({first}, {second}):\n{body}\n"
