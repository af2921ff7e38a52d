"""Gathers the statistics of the activations."""
