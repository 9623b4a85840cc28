"""The host's devices: what they are, which of them a backend uses, and their state during a turn."""
