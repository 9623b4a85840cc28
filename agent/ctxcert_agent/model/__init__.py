"""What a model's own files say about it. Only headers are read."""
