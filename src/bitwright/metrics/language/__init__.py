"""Metrics of models that write text."""
