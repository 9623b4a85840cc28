"""Talking to a backend, and timing the bytes that come back."""
