"""ctxcert: how much context a machine really serves with a model.

The names exported here and the messages in `ctxcert.v1` are the public Python interface. The other
modules serve the agent and the aggregator, and may change in any release.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
