"""The connection to the aggregator, and the answers that come back over it."""
