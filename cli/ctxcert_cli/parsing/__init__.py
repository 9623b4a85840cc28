"""What the commands are declared with: shared options, types of value, and importing on demand."""
