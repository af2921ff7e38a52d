"""Finding and exporting a model, and writing its output folder."""
