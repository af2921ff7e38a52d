"""Checks plans on held-out data, and picks the one to ship."""
