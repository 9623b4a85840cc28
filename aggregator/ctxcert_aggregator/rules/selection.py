"""Which cells an admin's selector picks."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from ctxcert.v1.admin_service_pb2 import Selector

_MOST_NAMES = 500  # each is a parameter of a statement, and those are limited


def selects(selector: Selector, node: str, labels: Mapping[str, str], model: str) -> bool:
    """Return whether a cell has all the selector's labels, and matches one of its patterns for node and for model."""
    has_labels = dict(selector.labels).items() <= dict(labels).items()
    return has_labels and _matches(node, selector.nodes) and _matches(model, selector.models)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    if not patterns:
        return True
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def named_nodes(selector: Selector) -> Sequence[str]:
    """Return the only nodes that a selector can pick. It is empty if any node may match."""
    has_pattern = any(character in name for name in selector.nodes for character in "*?[")
    if has_pattern or len(selector.nodes) > _MOST_NAMES:
        return ()
    return list(selector.nodes)
