"""From a table of costs to a ladder of plans. It reaches the model only through a `Builder`."""
