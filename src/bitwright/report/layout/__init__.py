"""Lays out what a job found as the dicts of `report.types`: one module for each job."""
