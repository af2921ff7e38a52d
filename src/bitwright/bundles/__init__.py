"""The files and names under which each client loads a result."""
