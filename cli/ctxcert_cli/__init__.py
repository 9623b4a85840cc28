"""The `ctxcert` command."""
