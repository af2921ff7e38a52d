"""The models that are timed. Between them, each kind of work in the cost model takes most of some time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bitwright.stages.tune.synthetic import Model, chain, convolutions, encoder, lookup, products, recurrent

_STATIC = ("8bit-static",)
_PRODUCTS = ("8bit-static", "8bit-token", "8bit-nbits")


class Case(NamedTuple):
    make: Callable[[], Model]
    recipes: tuple[str, ...]
    """Those that it is timed under, beside float."""


CASES = (
    Case(partial(encoder, blocks=2, width=256, tokens=32), _PRODUCTS),
    Case(partial(encoder, blocks=2, width=320, tokens=256), _PRODUCTS),
    Case(partial(encoder, blocks=2, width=512, tokens=96), _PRODUCTS),
    Case(partial(encoder, blocks=2, width=768, tokens=160), _PRODUCTS),
    Case(partial(encoder, blocks=5, width=640, tokens=1), _PRODUCTS),  # it waits for memory
    Case(partial(encoder, blocks=4, width=64, tokens=2), _STATIC),  # and this for calls
    Case(partial(products, rows=1536, columns=1536), _PRODUCTS),
    Case(partial(products, rows=2048, columns=32), _PRODUCTS),  # rounding the input takes the longest
    Case(partial(products, rows=32, columns=2048), _PRODUCTS),  # and here, scaling the result
    Case(partial(chain, "Add"), _STATIC),
    Case(partial(chain, "Transpose"), _STATIC),
    Case(partial(chain, "LayerNormalization"), _STATIC),
    Case(partial(chain, "Gelu"), _STATIC),
    Case(partial(chain, "Softmax"), _STATIC),
    Case(partial(convolutions, channels=64, side=48, kernel=3), _STATIC),
    Case(partial(convolutions, channels=256, side=12, kernel=3), _STATIC),
    Case(partial(convolutions, channels=96, side=48, kernel=1), _STATIC),
    Case(partial(convolutions, channels=640, side=12, kernel=1), _STATIC),
    Case(partial(convolutions, channels=192, side=32, kernel=3, groups=192), _STATIC),
    Case(recurrent, ("8bit-dynamic",)),
    Case(lookup, ("8bit-float", "3bit-float")),
)
