"""A conversation as modeld takes it: a stable prefix, a volatile suffix and one manifest over both."""

import hashlib
from collections.abc import Sequence
from typing import Any

from ctxcert_agent.wire.reply import Message


def split(messages: Sequence[Message]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the prefix, which is the first message, and the suffix, which is the rest.

    The keys mix upper and lower case on purpose: modeld ignores a key in the wrong case.
    """
    segments = []
    offset = 0
    for message in messages:
        end = offset + len(message["content"].encode())  # bytes, not characters
        # Any kind but a chat role makes modeld drop the prefix without an error.
        role = message["role"]
        segments.append({"kind": role, "stable": role == "system", "byte_start": offset, "byte_end": end})
        offset = end
    prefix = messages[0]["content"]
    manifest = {
        "profile_id": "ctxcert",
        "prompt_format": "chatml",
        "add_bos": True,
        "stable_bytes": segments[0]["byte_end"],
        "total_bytes": offset,
        "stable_byte_hash": hashlib.sha256(prefix.encode()).hexdigest(),
        "segments": segments,
    }
    suffix = "".join(message["content"] for message in messages[1:])
    return {"Text": prefix, "Manifest": manifest}, {"Text": suffix, "Manifest": manifest}
