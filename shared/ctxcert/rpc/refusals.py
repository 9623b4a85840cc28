"""Telling an agent that its node was removed, so that it stops serving the node's certificates."""

from collections.abc import Iterable

Metadata = Iterable[tuple[str, str | bytes]]

# The code, which the aggregator sends as trailing metadata.
REMOVED_METADATA = (("ctxcert-refusal", "removed"),)
# Releases up to 0.2.0 send and read only these words, so a refusal must go on containing them.
REMOVED = "was removed from the fleet"


def means_removed(trailing_metadata: Metadata | None, details: str) -> bool:
    """Return whether a failed call says that the caller was removed from the fleet."""
    if REMOVED_METADATA[0] in list(trailing_metadata or ()):
        return True
    return REMOVED in details
