"""Everything that the aggregator remembers. No SQL leaves this package."""
