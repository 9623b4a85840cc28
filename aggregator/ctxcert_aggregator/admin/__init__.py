"""What an operator does to an aggregator's files: setting up, backing up and checking exports."""
