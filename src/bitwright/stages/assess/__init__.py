"""Draws the conclusions that a report shows from what the other stages measured."""
