"""What is measured when. Only `scheduler` does any I/O; the rest are decisions that take the time."""
