"""Metrics of models that choose: a class, several labels, a tag for each token, or a span."""
