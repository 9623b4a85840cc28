"""Carrying out leased runs, and keeping their samples until the aggregator has them."""
