"""Reading and writing text that people type and read."""
