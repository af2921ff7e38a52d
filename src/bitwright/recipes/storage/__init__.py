"""The ways to keep a weight in a file: one module each, listed in `catalog.STORAGES`."""
