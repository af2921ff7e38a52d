"""A layer: one constant weight, and the operators that use it."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bitwright.records.batch import Array

Kind = Literal["matmul", "conv", "table", "constant", "product"]


@dataclass(frozen=True)
class Site:
    """One operator that computes with the weight. Tensors are given by name."""

    input: str
    output: str
    end: str
    """The output after the bias (MatMul) or the Relu (Conv) that an integer kernel takes in."""
    bias: str | None = None


@dataclass(frozen=True)
class Product:
    """A MatMul of two activations."""

    left: str
    right: str
    result: str
    probabilities: bool
    """Whether the left one is a Softmax's result."""


@dataclass(frozen=True)
class Window:
    """Which input pixels a convolution combines."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Layer:
    """The weight is seen as a matrix of `rows` inputs by `columns` outputs."""

    name: str
    op: str
    kind: Kind
    weight: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """The weight's axes, in the order that makes it that matrix."""
    columns: int
    itemsize: int = 4
    sites: tuple[Site, ...] = ()
    lookups: tuple[Site, ...] = ()
    """Gather nodes that read the weight as an embedding table."""
    window: Window | None = None
    pinned: str = ""
    """Why the layer must stay in float, if it must."""
    conditional: bool = False
    """Used in a branch or a loop, which the data may seldom reach, or fed by an optional input."""
    aliases: tuple[str, ...] = ()
    """Other names that it answers to. The first is its name in the graph."""
    product: Product | None = None
    """What it computes, if it is one of attention's own products and so has no weight."""
    graph: str = ""
    """The role of the graph that holds it, where the model has several."""
    cached_sites: tuple[Site, ...] = ()
    """Its sites in a merged decoder's other branch, which are written but not observed."""
    repeats: bool = False
    """Whether it runs at each step of its driver's loop."""

    def within(self, graph: str, prefix: str) -> "Layer":
        """The layer as part of a model of several graphs.

        Args:
            graph: The role of its own graph, which leads its names. Empty if there is no other.
            prefix: What leads the names of that graph's tensors.
        """
        if not graph:
            return self

        def moved(site: Site) -> Site:
            bias = prefix + site.bias if site.bias else None
            return Site(prefix + site.input, prefix + site.output, prefix + site.end, bias)

        product = self.product
        if product:
            tensors = (prefix + product.left, prefix + product.right, prefix + product.result)
            product = Product(*tensors, product.probabilities)
        return replace(
            self,
            name=f"{graph}/{self.name}",
            aliases=tuple(f"{graph}/{name}" for name in self.aliases),
            weight=prefix + self.weight if self.weight else "",
            sites=tuple(map(moved, self.sites)),
            lookups=tuple(map(moved, self.lookups)),
            product=product,
            graph=graph,
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.size // self.columns

    @property
    def depthwise(self) -> bool:
        """Each output channel sees one input channel. The runtime's kernel for this cannot saturate."""
        return self.window is not None and self.window.groups == self.columns > 1 and self.shape[1] == 1

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(site.input for site in self.sites)

    @property
    def source(self) -> str:
        """Layers that see the same rows of input have the same source, and share statistics."""
        return repr((self.inputs, self.window))

    def to_matrix(self, weight: Array) -> Array:
        """From the weight's own shape to [rows, columns]."""
        return np.ascontiguousarray(weight.transpose(self.order).reshape(self.rows, self.columns), np.float32)

    def from_matrix(self, matrix: Array) -> Array:
        ordered = matrix.reshape([self.shape[axis] for axis in self.order])
        return np.ascontiguousarray(ordered.transpose(np.argsort(self.order)))
