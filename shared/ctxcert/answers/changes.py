"""A watch that carries only the answers that have changed. Each has a signed record, and a node may have hundreds."""

import hashlib

from ctxcert.answers.freshness import with_statement
from ctxcert.v1.answer_pb2 import Answer
from ctxcert.v1.certificate_service_pb2 import Update


class Sender:
    """The server's end of one stream."""

    def __init__(self) -> None:
        self._positions: dict[str, dict[bytes, int]] = {}  # of the answers that the reader has, by node and digest

    def shorten(self, update: Update) -> None:
        """Replace each answer that the reader already has by its position."""
        before = self._positions.get(update.node, {})
        kept = []
        changed = {}
        for answer in update.answers:
            if answer.HasField("statement"):  # it is new each time, and the same for all that it lists
                update.statement.CopyFrom(answer.statement)
                answer.ClearField("statement")
                answer.ClearField("stated_at")
            digest = hashlib.sha256(answer.SerializeToString(deterministic=True)).digest()
            if digest in before:
                kept.append(digest)
            else:
                changed[digest] = answer
        self._positions[update.node] = {digest: position for position, digest in enumerate([*kept, *changed])}
        short = Update(answers=changed.values(), kept=[before[digest] for digest in kept])
        update.ClearField("answers")
        update.MergeFrom(short)


class Receiver:
    """The reader's end of one stream."""

    def __init__(self) -> None:
        self._answers: dict[str, list[Answer]] = {}  # by node

    def complete(self, update: Update) -> None:
        """Put back the answers that the server has left out."""
        before = self._answers.get(update.node, [])
        whole = Update(answers=[*(before[position] for position in update.kept), *update.answers])
        self._answers[update.node] = list(whole.answers)
        update.ClearField("answers")
        update.ClearField("kept")
        if update.node and update.HasField("statement"):
            whole = Update(answers=with_statement(whole.answers, update.statement))
            update.ClearField("statement")
        update.MergeFrom(whole)
