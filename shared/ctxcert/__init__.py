"""ctxcert: how much context a machine really serves with a model.

The names exported here and the messages in `ctxcert.v1` are the public Python interface. The other
modules serve the agent and the aggregator, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ctxcert.reader.advice import Advice, Expected
    from ctxcert.reader.client import Choice, Client

__version__ = "0.3.0"

__all__ = ["Advice", "Choice", "Client", "Expected", "__version__"]

_MODULE_OF = {
    "Advice": "ctxcert.reader.advice",
    "Expected": "ctxcert.reader.advice",
    "Choice": "ctxcert.reader.client",
    "Client": "ctxcert.reader.client",
}


def __getattr__(name: str) -> object:
    """Import an export on its first use, since importing gRPC takes longer than all of `ctxcert --help`."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ctxcert' has no attribute {name!r}")
    module = importlib.import_module(_MODULE_OF[name])
    return getattr(module, name)
