"""Reading a text file as people save it."""

import codecs
import re
from pathlib import Path

from ctxcert.errors import ConfigError


def read_text(path: Path) -> str:
    """Return a file's text, with every line ending made a newline.

    It may be UTF-8 with or without a byte order mark, or the UTF-16 that Windows tools write.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8", "save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)
