"""Calling the aggregator as an admin."""

from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from ctxcert.rpc.constants import USER_KEY
from ctxcert.v1.admin_service_pb2_grpc import AdminServiceStub
from ctxcert_cli.connect import connection
from ctxcert_cli.connect.owner import user_name
from ctxcert_cli.connect.state_dirs import resolve

Reply = TypeVar("Reply", bound=Message)
_LIMIT_S = 600  # a new policy has every cell's evidence judged again


def ask(state_dir: Path, method: str, request: Message, reply_type: type[Reply]) -> Reply:
    """Call a method of AdminService, naming this user for the audit log."""
    user = user_name().encode("ascii", "replace").decode()

    def rpc(channel: grpc.Channel, limit_s: float) -> Any:
        send = getattr(AdminServiceStub(channel), method)
        return send(request, timeout=limit_s, metadata=[(USER_KEY, user)])

    reply = connection.call(resolve(state_dir), rpc, _LIMIT_S, repeatable=False)
    assert isinstance(reply, reply_type)
    return reply
