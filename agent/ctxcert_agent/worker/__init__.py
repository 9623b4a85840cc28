"""The process that takes the turns of one run."""
