"""Answers to readers. The aggregator and the agents serve them by the same rules."""
