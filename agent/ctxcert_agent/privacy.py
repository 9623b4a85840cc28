"""The API key, and keeping it and the operator's own text out of what leaves the host."""

import os
import re

from ctxcert.config import read_text
from ctxcert.errors import ConfigError
from ctxcert_agent.config import Target

_QUOTE_CHARS = 24


def api_key(target: Target) -> str | None:
    if target.api_key_file:
        key, place = read_text(target.api_key_file).strip(), str(target.api_key_file)
    elif target.api_key_env:
        # The name is not shown, in case it is the key itself that was passed.
        key, place = os.environ.get(target.api_key_env, "").strip(), "the variable named for it"
    else:
        return None
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"there is no API key in {place}: it must be set, and hold one word of ASCII")
    return key


def without_key(message: str, key: str | None) -> str:
    return _without(message, key, min(len(key), 8)) if key else message


def without_quotes(message: str, private: str) -> str:
    """Servers quote the request in some errors."""
    return _without(message, " ".join(private.split()), _QUOTE_CHARS) if private else message


def _without(message: str, private: str, length: int) -> str:
    """Every stretch of `length` that stands in the private text goes, so that a cut-off quote goes too."""
    hidden = set[int]()
    for start in range(len(message) - length + 1):
        if message[start : start + length] in private:
            hidden.update(range(start, start + length))
    return "".join(
        "[redacted]" * (index - 1 not in hidden) if index in hidden else char for index, char in enumerate(message)
    )
