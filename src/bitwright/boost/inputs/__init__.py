"""Checks the arrays and frames that users give, and turns them into matrices of numbers."""
