"""The ways to compute a layer: one module each, listed in `catalog.KERNELS`."""
