"""Option types and defaults that need no heavy imports."""

import os
from collections.abc import Callable
from pathlib import Path

import click

from ctxcert.text.units import parse_tokens

_MOST_TOKENS = 2**31


def _tokens(text: str) -> int:
    tokens = parse_tokens(text)
    if tokens >= _MOST_TOKENS:
        raise ValueError(f"{text} is too large for a context")
    return tokens


def _token_list(text: str) -> list[int]:
    return [_tokens(word) for word in text.strip(", ").split(",")]


TOKENS = click.types.FuncParamType(_tokens)
TOKENS.name = "tier"
TOKEN_LIST = click.types.FuncParamType(_token_list)
TOKEN_LIST.name = "tiers"


def suggesting(*words: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Shell completion for an option that is checked elsewhere."""
    return lambda _context, _parameter, typed: [word for word in words if word.startswith(typed)]


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ctxcert"
