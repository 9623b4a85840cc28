"""The agent: it reads a host and measures turns. It never judges."""
