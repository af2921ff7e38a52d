"""Runs trained trees on rows, for scores and for SHAP values."""
