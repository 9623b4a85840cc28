"""Safe reading and printing of proto messages."""

import json
import re
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message


def measured(message: Message, field: str) -> float | None:
    """Return an optional figure, or None. Read directly, a missing time is 0 ms and passes every budget."""
    return getattr(message, field) if message.HasField(field) else None


def label(enum: Any, value: int) -> str:
    """Return an enum value as people read it: TURN_KIND_NEW_SESSION is `new_session`."""
    enum_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", enum.DESCRIPTOR.name).lower()  # TurnKind is turn_kind
    value_name = str(enum.Name(value)).lower()
    return value_name.removeprefix(f"{enum_name}_")


def to_json(message: Message) -> str:
    """Return the JSON that users see: proto field names, with zero claims included."""
    fields = MessageToDict(message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True)
    return json.dumps(fields, indent=2)
