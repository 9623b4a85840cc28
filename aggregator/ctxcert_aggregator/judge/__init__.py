"""Decides what the evidence shows, and what to measure next. It is pure, keeps no state and names no backend."""
