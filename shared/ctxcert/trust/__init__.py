"""Signatures and TLS identities."""
