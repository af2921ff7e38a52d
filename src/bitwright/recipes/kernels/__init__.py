"""The ways to compute a layer. Each is one module here, and one line in `catalog.KERNELS`."""
