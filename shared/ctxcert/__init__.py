"""ctxcert: how much context a machine really serves with a model.

The names exported here and the messages in `ctxcert.v1` are the public Python interface. The other
modules serve the agent and the aggregator, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctxcert.reader.advice import Advice, Expected
    from ctxcert.reader.client import Choice, Client

__version__ = "0.2.0"

__all__ = ["Advice", "Choice", "Client", "Expected", "__version__"]

_HOMES = {"Advice": "advice", "Expected": "advice", "Choice": "client", "Client": "client"}


def __getattr__(name: str) -> object:
    """Importing gRPC takes longer than all of `ctxcert --help`."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ctxcert' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ctxcert.reader.{_HOMES[name]}"), name)
