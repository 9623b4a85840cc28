"""The loop that leases runs, and the agents that are connected to it."""
