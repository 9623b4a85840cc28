"""The aggregator: it plans runs, stores samples and issues records. It never measures."""
