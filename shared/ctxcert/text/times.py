"""Moments, for messages and for people."""

from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp


def stamp(moment: datetime | None) -> Timestamp | None:
    return Timestamp(seconds=int(moment.timestamp()), nanos=moment.microsecond * 1000) if moment else None


def format_moment(moment: datetime | Timestamp) -> str:
    moment = moment.ToDatetime(UTC) if isinstance(moment, Timestamp) else moment.astimezone(UTC)
    return f"{moment:%Y-%m-%d %H:%M} UTC"
