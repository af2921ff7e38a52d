"""Prices every recipe for every layer."""
