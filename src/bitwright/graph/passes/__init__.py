"""Changes to a graph, each with a stated contract."""
