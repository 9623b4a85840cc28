"""Moments, for messages and for people."""

from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp


def stamp(moment: datetime | None) -> Timestamp | None:
    """Return a moment as a proto timestamp. None stays None, which leaves a field unset."""
    if moment is None:
        return None
    return Timestamp(seconds=int(moment.timestamp()), nanos=moment.microsecond * 1000)


def format_moment(moment: datetime | Timestamp) -> str:
    """Return a moment in UTC, to the minute."""
    if isinstance(moment, Timestamp):
        moment = moment.ToDatetime(UTC)
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
