"""Checking that a host is ready to run an agent."""
