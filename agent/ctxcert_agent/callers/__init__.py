"""Who sends a turn: the agent itself, or contenox."""
