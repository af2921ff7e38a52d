"""Fits the cost model to this machine."""
