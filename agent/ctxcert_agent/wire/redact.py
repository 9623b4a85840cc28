"""The API key, and keeping it and the operator's own text out of what leaves the host."""

import os
import re

from ctxcert.errors import ConfigError
from ctxcert.text.files import read_text
from ctxcert_agent.target import Target

_KEY_PART_CHARS, _QUOTE_CHARS, _LINE_CHARS = 8, 24, 12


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
    """Every stretch of it goes, so that a key which was cut off goes too."""
    length = min(len(key or ""), _KEY_PART_CHARS)
    starts = [i for i in range(len(message) - length + 1) if key and message[i : i + length] in key]
    hidden = {index for start in starts for index in range(start, start + length)}
    return "".join(
        "[redacted]" * (index - 1 not in hidden) if index in hidden else char for index, char in enumerate(message)
    )


def without_quotes(message: str, private: str) -> str:
    """Servers quote the request in some errors, escaped in ways of their own. All from the first sign of it goes."""
    if not private.strip():
        return message
    plain = re.sub(r"\\+", "", re.sub(r"\\+[nrt]", " ", message))
    plain, lines = " ".join(plain.split()), [" ".join(line.split()) for line in private.replace("\\", "").splitlines()]
    text = " ".join(filter(None, lines))
    starts = [i for i in range(len(plain) - _QUOTE_CHARS + 1) if plain[i : i + _QUOTE_CHARS] in text][:1]
    starts += [plain.index(line) for line in lines if len(line) >= _LINE_CHARS and line in plain]
    starts += [nonce.start() for nonce in re.finditer(r"# \d{12}", plain)]
    return plain[: min(starts)] + "[redacted]" if starts else message
