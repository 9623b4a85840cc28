"""What an operator does with an aggregator's files. The command line reaches the store only through this package."""
