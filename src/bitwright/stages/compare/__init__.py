"""Measures any model against the one that it was made from."""
