"""One module for each program that serves models."""
