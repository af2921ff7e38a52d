"""Chooses the bins of each feature, and replaces the values of a table by their bins."""
