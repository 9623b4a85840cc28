"""Functions that no turn has sent before, in a few shapes whose sizes are known beforehand.

The names are drawn without a seed, since a backend's caches and its drafter outlive a run. Every word has four letters
and is one token in the common vocabularies, so all functions of one shape have the same size. That was checked for
Llama 2 and 3, Qwen 2 and 3.5, Gemma 4, GPT-2, StarCoder, DeepSeek Coder, Command R and SmolLM2.
"""

import random
import re

VERBS = (
    "bind", "call", "cast", "clip", "copy", "draw", "drop", "dump", "edit", "emit", "fill", "find", "grow", "hash",
    "hide", "init", "join", "keep", "lift", "load", "lock", "make", "mark", "move", "open", "pack", "pick", "play",
    "plot", "poll", "post", "pull", "push", "rank", "read", "roll", "save", "scan", "seek", "send", "show", "skip",
    "sort", "stop", "swap", "sync", "test", "trim", "view", "walk", "wrap",
)  # fmt: skip
NOUNS = (
    "area", "base", "bits", "body", "book", "card", "case", "cell", "city", "code", "cost", "data", "date", "days",
    "edge", "file", "flag", "font", "form", "game", "grid", "head", "host", "icon", "info", "item", "keys", "line",
    "link", "mail", "mask", "menu", "mode", "name", "node", "note", "page", "pair", "part", "path", "plan", "pool",
    "port", "rate", "role", "room", "root", "rows", "rule", "seed", "sign", "site", "size", "span", "step", "tags",
    "task", "team", "term", "text", "time", "tool", "unit", "user", "word", "year", "zone",
)  # fmt: skip
NAME_COUNT = len(VERBS) * len(NOUNS) * (len(NOUNS) - 1)
SHAPES = (
    "def {name}({a}):\n    return {a} * {n}\n\n",
    "def {name}({a}):\n    return not {a}\n\n",
    "def {name}({a}):\n    return sum({a})\n\n",
    "def {name}({a}, {b}):\n    return [x + {n} for x in {a} if x < {b}]\n\n",
    "def {name}({a}, {b}):\n    if {b} in {a}:\n        return {a}.index({b})\n    return -{n}\n\n",
    "def {name}({a}, {b}):\n    for x in {a}:\n        {b} = max({b}, x - {n})\n    return {b}\n\n",
    "def {name}({a}, {b}):\n    {a}.append({b})\n    return {a}[-{n}:]\n\n",
    "def {name}({a}, {b}):\n    while {a} > {n}:\n        {a} //= {b}\n    return {a}\n\n",
)
STAND_IN_NAME = "load_user_rows"
# Markdown may escape an underscore.
_NAME = re.compile(rf"(?<![a-z])({'|'.join(VERBS)})\\?_({'|'.join(NOUNS)})\\?_({'|'.join(NOUNS)})(?![a-z])")


def new_name(rng: random.Random) -> str:
    """Return a name of a verb and two nouns."""
    return "_".join([rng.choice(VERBS), *rng.sample(NOUNS, 2)])


def function(shape: str, name: str, rng: random.Random) -> str:
    """Return a function of this shape and name, followed by a blank line."""
    first, second = rng.sample(NOUNS, 2)
    return shape.format(name=name, a=first, b=second, n=rng.randint(10, 99))


def stand_in(shape: str) -> str:
    """Return the function that is counted for all of its shape."""
    return shape.format(name=STAND_IN_NAME, a="data", b="size", n=37)


def names_in(text: str) -> set[str]:
    """Return all names in a text that `new_name` could have made."""
    return {"_".join(words) for words in _NAME.findall(text.lower())}
