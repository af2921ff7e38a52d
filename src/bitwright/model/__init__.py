"""A model: its graphs, and the driver that runs them."""
