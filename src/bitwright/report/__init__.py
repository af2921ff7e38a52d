"""Results as text, JSON or HTML. Computes nothing."""
