"""Metrics of outputs that are read as numbers or as sound."""
