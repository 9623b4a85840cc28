"""Calling the aggregator as an admin, and printing what it says."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import grpc
from google.protobuf.message import Message

from ctxcert.messages import to_json
from ctxcert.rpc.network import USER_KEY
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert_aggregator.report.text import printable
from ctxcert_cli.connect import connection
from ctxcert_cli.connect.paths import user_name

Reply = TypeVar("Reply", bound=Message)
_LIMIT_S = 600  # a new policy has every cell's evidence judged again


def ask(state_dir: Path, method: str, request: Message, reply: type[Reply]) -> Reply:
    def rpc(channel: grpc.Channel, limit_s: float) -> Any:
        user = user_name().encode("ascii", "replace").decode()
        return getattr(AdminServiceStub(channel), method)(request, timeout=limit_s, metadata=[(USER_KEY, user)])

    answer = connection.call(state_dir, rpc, _LIMIT_S, repeatable=False)
    assert isinstance(answer, reply)
    return answer


def say(text: str) -> None:
    click.echo(printable(text))


def printed_as_json(message: Message, as_json: bool) -> bool:
    if as_json:
        click.echo(to_json(message))
    return as_json


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], empty: str) -> None:
    """Plain columns that are never wrapped or cut, so that grep and awk work on them."""
    cells = [[printable(str(value)) or "-" for value in row] for row in rows]
    if not cells:
        say(empty)
        return
    cells.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(value.ljust(width) for value, width in zip(row, widths, strict=True)).rstrip())
