"""Splits the user's data, by its content and a seed, into a part to calibrate on and a part held out."""

from bitwright.data.split.lazy import joined, picked
from bitwright.data.split.opening import open_data
from bitwright.data.split.value import Split

__all__ = ["Split", "joined", "open_data", "picked"]
