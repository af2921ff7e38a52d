"""Finds, exports and checks a float model."""
