"""Safe reading and printing of proto messages."""

import json

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message


def measured(message: Message, field: str) -> float | None:
    """An optional figure, or None. Read directly, a missing time is 0 ms and passes every budget."""
    return getattr(message, field) if message.HasField(field) else None


def to_json(message: Message) -> str:
    """The JSON that users see: proto field names, with zero claims included."""
    fields = MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    return json.dumps(fields, indent=2)
