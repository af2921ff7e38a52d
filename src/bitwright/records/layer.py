"""A layer: one constant weight, and the operators that use it."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from bitwright.records.batch import Array

Kind = Literal["matmul", "conv", "table", "constant", "product"]
"""How a layer's weight is used. A `constant` is only stored smaller, and a `product` has no weight."""


@dataclass(frozen=True)
class Site:
    """One operator that computes with the weight. Tensors are given by name."""

    input: str
    output: str
    end: str
    """The output after the bias (MatMul) or the Relu (Conv) that an integer kernel takes in."""
    bias: str | None = None

    def prefixed(self, prefix: str) -> "Site":
        """Return the site with a prefix on each of its tensors' names."""
        bias = prefix + self.bias if self.bias else None
        return Site(prefix + self.input, prefix + self.output, prefix + self.end, bias)


@dataclass(frozen=True)
class Product:
    """A MatMul of two activations. Tensors are given by name."""

    left: str
    right: str
    result: str
    probabilities: bool
    """Whether the left one is a Softmax's result."""

    def prefixed(self, prefix: str) -> "Product":
        """Return the product with a prefix on each of its tensors' names."""
        return Product(prefix + self.left, prefix + self.right, prefix + self.result, self.probabilities)


@dataclass(frozen=True)
class Window:
    """Which input pixels a convolution combines. The fields mean what Conv's attributes do."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    groups: int
    has_stated_pads: bool = field(default=True, repr=False)
    """False if the runtime works them out from the input's size, so that `pads` are only near."""


@dataclass(frozen=True)
class Layer:
    """One weight, which is seen as a matrix of `rows` inputs by `columns` outputs.

    Attributes:
        name: What plans and reports call it.
        op: The type of the operator that uses the weight.
        kind: How that uses it.
        weight: The name of its initializer. Empty for one of attention's products.
        shape: The weight's own.
        order: The weight's axes, in the order that makes it the matrix.
        columns: The matrix's outputs.
        itemsize: The bytes of one float weight.
        sites: The operators that multiply an activation by the weight.
        lookups: The Gather nodes that read the weight as an embedding table.
        window: Of a convolution.
        pinned: Why the layer must stay in float, if it must.
        conditional: Whether the data may seldom reach it, as in a branch, a loop or a table of rotary angles,
            or it is fed by an optional input.
        aliases: Other names that it answers to. The first is that of its node or tensor in the user's file.
        product: What it computes, if it is one of attention's own products.
        graph: The role of the graph that holds it, where the model has several.
        cached_sites: Its sites in a merged decoder's other branch, which are written but not observed.
        repeats: Whether it runs at each step of its driver's loop.
        made_up_name: What plans up to version 3 may call it, if a pass made up its name in the graph.
    """

    name: str
    op: str
    kind: Kind
    weight: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    columns: int
    itemsize: int = 4
    sites: tuple[Site, ...] = ()
    lookups: tuple[Site, ...] = ()
    window: Window | None = None
    pinned: str = ""
    conditional: bool = False
    aliases: tuple[str, ...] = ()
    product: Product | None = None
    graph: str = ""
    cached_sites: tuple[Site, ...] = ()
    repeats: bool = False
    made_up_name: str = ""

    def within(self, graph: str, prefix: str) -> "Layer":
        """Return the layer as part of a model of several graphs.

        Args:
            graph: The role of its own graph, which leads its names. Empty if there is no other.
            prefix: What leads the names of that graph's tensors.
        """
        if not graph:
            return self
        return replace(
            self,
            name=f"{graph}/{self.name}",
            aliases=tuple(f"{graph}/{name}" for name in self.aliases),
            weight=prefix + self.weight if self.weight else "",
            sites=tuple(site.prefixed(prefix) for site in self.sites),
            lookups=tuple(site.prefixed(prefix) for site in self.lookups),
            product=self.product.prefixed(prefix) if self.product else None,
            graph=graph,
            made_up_name=f"{graph}/{self.made_up_name}" if self.made_up_name else "",
        )

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """The matrix's inputs."""
        return self.size // self.columns

    @property
    def depthwise(self) -> bool:
        """Whether each output channel sees one input channel. The runtime's kernel then cannot saturate."""
        if self.window is None or self.columns == 1:
            return False
        return self.window.groups == self.columns and self.shape[1] == 1

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the activations that the weight multiplies."""
        return tuple(site.input for site in self.sites)

    @property
    def source(self) -> str:
        """The key of its statistics, which layers that see the same rows of input share.

        Saved calibrations hold these keys, so the name and the fields of `Window` must stay as they are.
        """
        return repr((self.inputs, self.window))

    def to_matrix(self, weight: Array) -> Array:
        """Turn an array of the weight's own `shape` into a contiguous [rows, columns] in float32."""
        matrix = weight.transpose(self.order).reshape(self.rows, self.columns)
        return np.ascontiguousarray(matrix, np.float32)

    def from_matrix(self, matrix: Array) -> Array:
        """Turn [rows, columns] into a contiguous array of the weight's own `shape`."""
        ordered = matrix.reshape([self.shape[axis] for axis in self.order])
        return np.ascontiguousarray(ordered.transpose(np.argsort(self.order)))
