"""Rounding of weights: scales, smoothing and GPTQ."""
