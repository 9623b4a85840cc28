"""Profiles: the built-in ones, and those in policy files."""
