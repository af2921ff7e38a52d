"""Figures and verdicts as people read them, for the reports and the model card alike."""
