"""Rounding of weights: scales, smoothing and error feedback."""
