"""The API key, and keeping it and the operator's own text out of what leaves the host."""

import os
import re

from ctxcert.errors import ConfigError
from ctxcert.text.files import read_text
from ctxcert_agent.target import Target

_REDACTED = "[redacted]"
# A match of at least so many characters is taken for a part of the key, a quote, or a quoted line.
_KEY_PART_CHARS = 8
_QUOTE_CHARS = 24
_LINE_CHARS = 12
_NONCE_LINE = re.compile(r"# \d{12}")  # opens every stable context


def api_key(target: Target) -> str | None:
    """Return the target's API key, or None if it has none. Raises ConfigError if the key is not where it says."""
    if target.api_key_file:
        key = read_text(target.api_key_file).strip()
        place = str(target.api_key_file)
    elif target.api_key_env:
        key = os.environ.get(target.api_key_env, "").strip()
        place = "the variable named for it"  # the name is not shown, in case the key itself was passed as the name
    else:
        return None
    if not re.fullmatch(r"[!-~]+", key):
        raise ConfigError(f"there is no API key in {place}: it must be set, and hold one word of ASCII")
    return key


def without_key(message: str, key: str | None) -> str:
    """Return the message with every part of the key redacted, so that a key that was cut off is hidden too."""
    if not key:
        return message
    length = min(len(key), _KEY_PART_CHARS)
    hidden: set[int] = set()
    for start in _starts_of_parts(message, key, length):
        hidden.update(range(start, start + length))
    shown = []
    for index, char in enumerate(message):
        if index not in hidden:
            shown.append(char)
        elif index - 1 not in hidden:
            shown.append(_REDACTED)
    return "".join(shown)


def without_quotes(message: str, private: str) -> str:
    """Return the message, cut off at the first sign of the private text.

    Servers quote the request in some errors, escaped in ways of their own. So both texts are compared without
    backslashes, and with single spaces.
    """
    if not private.strip():
        return message
    unescaped = re.sub(r"\\+[nrt]", " ", message).replace("\\", "")
    plain = _single_spaced(unescaped)
    private_lines = [_single_spaced(line) for line in private.replace("\\", "").splitlines()]
    private_text = " ".join(line for line in private_lines if line)

    starts = _starts_of_parts(plain, private_text, _QUOTE_CHARS)
    starts += [plain.index(line) for line in private_lines if len(line) >= _LINE_CHARS and line in plain]
    starts += [nonce.start() for nonce in _NONCE_LINE.finditer(plain)]
    if not starts:
        return message
    return plain[: min(starts)] + _REDACTED


def _starts_of_parts(message: str, secret: str, length: int) -> list[int]:
    """Return each position in the message at which `length` characters of the secret follow."""
    return [start for start in range(len(message) - length + 1) if message[start : start + length] in secret]


def _single_spaced(text: str) -> str:
    return " ".join(text.split())
