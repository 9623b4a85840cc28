"""Streamed answers for tests, on a clock that the test sets."""

import json

from ctxcert_agent.backends.openai import CompletionStream
from ctxcert_agent.wire.reply import Reply


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def finish(reason="stop", **usage):
    return {"choices": [{"delta": {}, "finish_reason": reason}], "usage": usage or None}


def read(*frames, stream_type=CompletionStream, status=200):
    """Each frame is a time in ms, and an event or raw bytes."""
    stream = stream_type(Reply(0))
    stream.status = status
    for ms, frame in frames:
        stream.feed(ms / 1000, frame if isinstance(frame, bytes) else f"data: {json.dumps(frame)}\n\n".encode())
    stream.end(99)
    return stream.reply
