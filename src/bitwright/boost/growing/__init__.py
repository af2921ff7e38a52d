"""Grows one tree from gradients and binned rows, on integer histograms."""
