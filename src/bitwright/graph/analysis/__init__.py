"""Questions about a graph, answered by following its edges."""
