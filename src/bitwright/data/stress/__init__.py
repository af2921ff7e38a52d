"""Stress samples: inputs that the model accepts and the user's samples do not show, derived from those."""
