"""Runs the model: calibration passes, sensitivity, latency and metrics."""
