"""From a table of costs to the plans to verify. It reaches the model only through a `Builder`."""
