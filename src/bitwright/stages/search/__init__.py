"""Searches for plans, from a table of costs and a few trial runs."""
