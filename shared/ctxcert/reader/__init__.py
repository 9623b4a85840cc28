"""The Python client, for programs that read certificates."""
