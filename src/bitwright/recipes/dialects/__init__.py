"""How graphs are spelt for each family of runtimes, beyond what their kernels write."""
