"""The order of listed answers, and the token that says where a page ended."""

import base64
import json
from typing import NamedTuple

from ctxcert.errors import ConfigError
from ctxcert.text.nesting import parse_json
from ctxcert.v1.answer_pb2 import Answer


class Position(NamedTuple):
    """An answer's place in a list. It names the answer, so a change between two pages skips nothing."""

    node: str = ""
    model: str = ""
    latency_tier: str = ""
    cell_id: str = ""


def position_of(answer: Answer) -> Position:
    return Position(node=answer.node, model=answer.model, latency_tier=answer.latency_tier, cell_id=answer.cell_id)


def token_after(last: Answer) -> str:
    """Return the token of the page that follows this answer."""
    text = json.dumps(position_of(last))
    return base64.urlsafe_b64encode(text.encode()).decode()


def read_token(token: str) -> Position:
    """Return the position after which a page starts. An empty token gives one that is before every answer."""
    if not token:
        return Position()
    try:
        parts = parse_json(base64.urlsafe_b64decode(token))
    except ValueError:
        parts = None
    is_whole = isinstance(parts, list) and len(parts) == len(Position._fields)
    if not is_whole or not all(isinstance(part, str) for part in parts):
        raise ConfigError("page_token must be the next_page_token of the page before")
    return Position(*parts)
