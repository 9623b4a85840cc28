"""Stubs generated from proto/ctxcert/v1 by `make stubs`."""
