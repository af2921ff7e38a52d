"""A table that unfolds to floats at load, where that costs less than unpacking its rows on each call."""

from bitwright.backends.cost_model import Work
from bitwright.recipes.kernels.floating import Floating, widened_bytes
from bitwright.recipes.smoothed import Smoothed
from bitwright.recipes.storage.base import Storage
from bitwright.recipes.storage.floats import Float32
from bitwright.records import Layer


class Unpacked(Floating):
    """Small in the file, but as fast and as large in memory as a float table."""

    name = "unpacked"
    unfolds_tables = True

    def takes(self, layer: Layer, smoothed: Smoothed) -> bool:
        return layer.kind == "table"

    def work(self, layer: Layer, storage: Storage, positions: float) -> Work:
        return super().work(layer, Float32(32), positions)

    def memory(self, layer: Layer, storage: Storage) -> int:
        return storage.nbytes(layer) + widened_bytes(layer, storage)
