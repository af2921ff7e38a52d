"""The ways in which a model's graphs are run."""
