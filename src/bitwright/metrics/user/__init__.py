"""Metrics that call the user's own function."""
