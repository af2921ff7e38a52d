"""Sees what the float model does with the data, and readies the data for the stages after it."""
