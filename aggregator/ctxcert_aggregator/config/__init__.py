"""The aggregator's config file."""
