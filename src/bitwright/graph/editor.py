"""Asks about a graph's nodes and values, and adds and replaces nodes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from bitwright.graph import serialized, walk
from bitwright.graph.naming import Namer
from bitwright.graph.serialized import INLINE_BYTES
from bitwright.graph.tensors import read_tensor, store_tensor
from bitwright.records import Array
from bitwright.support.scratch import Scratch

T = TypeVar("T")
Value = ir.Value
Operand = ir.Value | Array | np.generic | None
"""An input of a new node. An array becomes a constant, and None is an optional input that is left out."""
Attribute = int | float | str | Sequence[int] | Sequence[float] | ir.Graph | None
"""An attribute of a new node. None leaves it out."""
MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
TO_THE_END = 2**31 - 1  # as the end of a slice
_AXES_AS_INPUT_SINCE = 18  # the opset, for all reductions but ReduceSum


def ints(*numbers: int) -> Array:
    """Make an int64 vector, as shapes and axes are."""
    return np.array(numbers, np.int64)


def users(value: Value) -> list[ir.Node]:
    """List once each node that reads a value."""
    return list(dict.fromkeys(use.node for use in value.uses()))


def sole_user(value: Value) -> ir.Node | None:
    """Return the node that reads a value, if nothing else does and it is in the same graph."""
    uses = list(value.uses())
    if len(uses) == 1 and not value.is_graph_output() and uses[0].node.graph is value.graph:
        return uses[0].node
    return None


def is_op(node: ir.Node | None, *kinds: str) -> bool:
    """Tell whether a node is one of ONNX's own operators, of one of these types."""
    return node is not None and node.domain == "" and node.op_type in kinds


def sole_followers(node: ir.Node, *kinds: str) -> list[ir.Node] | None:
    """List the nodes after this one, if each alone reads the one before and they are of these types."""
    chain = [node]
    for kind in kinds:
        user = sole_user(chain[-1].outputs[0])
        if user is None or not is_op(user, kind):
            return None
        chain.append(user)
    return chain[1:]


def operand(node: ir.Node, index: int) -> Value:
    """Return an input that the node must have."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional_operand(node: ir.Node, index: int) -> Value | None:
    """Return an input that the node may do without."""
    return node.inputs[index] if index < len(node.inputs) else None


def other_operand(node: ir.Node, value: Value) -> Value:
    """Return the input of a binary operator that is not `value`."""
    if node.inputs[0] is value:
        return operand(node, 1)
    return operand(node, 0)


def attribute(node: ir.Node, name: str, default: T) -> T:
    """Return the value of a node's attribute, or `default` if the node does not set it."""
    if name not in node.attributes:
        return default
    value: T = node.attributes[name].value
    return value


def constant_shape(value: Value | None) -> tuple[int, ...] | None:
    """Return the shape of a constant, or None for any other value."""
    if value is None or value.const_value is None:
        return None
    return tuple(value.const_value.shape.numpy())


def is_float_constant(value: Value) -> bool:
    """Tell whether a value is a constant in float32."""
    return value.const_value is not None and value.const_value.dtype == ir.DataType.FLOAT


def name_of(value: Value) -> str:
    """Return the name that every value of a loaded graph has."""
    assert value.name is not None
    return value.name


class Editor:
    """A model opened for change. New nodes may be added in any order, since `finish` sorts and tidies.

    Attributes:
        model: The model as it stands.
        graph: Its main graph.
        scratch: Holds its large tensors.
        values: The tensors that it came with, at any depth, by name. `replace` keeps this up to date.
        scope: The graph that takes new nodes.
        chains: For each call of `deferred`, its size and the constants that it has stored.
        defaults: The inputs that have a default value. Until `finish`, they are inputs like any other.
        namer: Makes up the new names.
    """

    def __init__(self, model: onnx.ModelProto | ir.Model, scratch: Scratch, frugal: bool = False) -> None:
        """Open a model.

        Args:
            model: A serialized one is copied. One in onnx_ir is changed in place.
            scratch: Holds its large tensors.
            frugal: Whether even quantized weights wait in the scratch store, and not in the graph.
        """
        self.model = model if isinstance(model, ir.Model) else serialized.editable(model)
        self.graph = self.model.graph
        self.scratch = scratch
        self.values = ir.convenience.create_value_mapping(self.graph)
        self.scope = self.graph
        self.chains: list[tuple[int, list[Value]]] = []
        self.defaults = self._take_defaults()
        self.namer = Namer([*self.values, *(node.name for node in self.nodes())])
        self._frugal = frugal
        self._made: dict[Hashable, Any] = {}  # each key has a type of its own

    def _take_defaults(self) -> dict[Value, ir.TensorProtocol]:
        """A caller may override a default, so no rewrite may take it for a constant."""
        defaults = {value: value.const_value for value in self.graph.inputs if value.const_value is not None}
        for value in defaults:
            self.graph.initializers.pop(name_of(value))
            value.const_value = None
        return defaults

    @property
    def opset(self) -> int:
        """The version of ONNX's own operators."""
        return self.model.opset_imports.get("", 0)

    def nodes(self) -> Iterator[ir.Node]:
        """Yield the present nodes at any depth, unless removed meanwhile. New ones go in the last's graph."""
        for node in list(walk.nodes_below(self.graph)):
            if node.graph is not None:
                self.scope = node.graph
                yield node
        self.scope = self.graph

    def fresh_name(self) -> str:
        """Make up a name that no node or tensor has."""
        return self.namer.fresh()

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Call `make` the first time that this key is given, and return that same result ever after."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    # Constants

    def array(self, value: Value) -> Array:
        """Read a constant, in its own shape."""
        assert value.const_value is not None
        return read_tensor(value.const_value, self.scratch)

    def assign(self, value: Value, array: Array) -> None:
        """Give a constant new contents, of any shape and type."""
        tensor = store_tensor(array, self.scratch)
        value.const_value = tensor
        value.shape = ir.Shape(array.shape)
        value.dtype = tensor.dtype

    def initializer(self, tensor: ir.TensorProtocol) -> Value:
        """Add a tensor to the main graph, under a new name."""
        value = ir.Value(name=self.fresh_name(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def zero_point(self, *shape: int) -> Value:
        """Add zeros for int8 weights.

        They are never shared: with `session.x64quantprecision=1`, a shared or absent one fails to load.
        """
        return self.initializer(ir.Tensor(np.zeros(shape, np.int8)))

    def stored(self, array: Array) -> Value:
        """Add a constant that waits in the scratch store if it is large."""
        return self.initializer(store_tensor(array, self.scratch))

    def constant(self, array: Array | np.generic) -> Value:
        """Add a constant. Small equal ones are shared."""
        data = np.asarray(array, order="C")
        if data.nbytes >= INLINE_BYTES:
            return self._unshared(data)
        key = (data.dtype, data.shape, data.tobytes())
        return self.once(key, lambda: self.initializer(ir.Tensor(data)))

    def deferred(self, size: int) -> Callable[[Array], Value]:
        """Start a chain of constants whose unpacking `gates.spread` may put off.

        Args:
            size: The number of weights that they unpack to.

        Returns:
            A function that adds one constant to the chain.
        """
        constants: list[Value] = []
        self.chains.append((size, constants))

        def store(array: Array) -> Value:
            constant = self._unshared(array)
            constants.append(constant)
            return constant

        return store

    def _unshared(self, array: Array) -> Value:
        if self._frugal:
            return self.stored(array)
        return self.initializer(ir.Tensor(array))

    # New nodes

    def node(
        self, kind: str, inputs: Sequence[Operand], outputs: int, domain: str, **attributes: Attribute
    ) -> ir.Node:
        """Add a node to the current scope.

        Args:
            kind: Its operator.
            inputs: Values, or arrays for constants.
            outputs: How many it has.
            domain: The operator's, which is empty for ONNX's own.
            attributes: Its attributes.
        """
        values = [self._as_value(given) for given in inputs]
        results = [ir.Value(name=self.fresh_name()) for _ in range(outputs)]
        node = ir.node(kind, values, attributes, domain=domain, outputs=results, name=results[0].name)
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        self.scope.append(node)
        return node

    def _as_value(self, given: Operand) -> Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        return self.constant(given)

    def op(self, kind: str, *inputs: Operand, domain: str = "", **attributes: Attribute) -> Value:
        """Add a node with one output, as `node` does, and return that output."""
        return self.node(kind, inputs, 1, domain, **attributes).outputs[0]

    def reshape(self, value: Value, *shape: int) -> Value:
        """Add a Reshape to a constant shape."""
        return self.op("Reshape", value, ints(*shape))

    def cast(self, value: Operand, to: ir.DataType = ir.DataType.FLOAT) -> Value:
        """Add a Cast."""
        return self.op("Cast", value, to=int(to))

    def reduce(self, kind: str, value: Value, *axes: int) -> Value:
        """Add a reduction such as ReduceMax, in the way that the model's opset spells it."""
        if self.opset >= _AXES_AS_INPUT_SINCE:
            return self.op(kind, value, ints(*axes))
        return self.op(kind, value, axes=list(axes))

    # Replacing

    def replace(self, old: Value, new: Value) -> None:
        """Give `new` the uses, name and type of `old`, and remove what only served `old`.

        The node that makes `new`, and the nodes right before that one, go on reading `old` if they do.
        """
        leading: list[ir.Node | None] = []
        producer = new.producer()
        if producer is not None:
            leading = [producer, *(value.producer() for value in walk.present(producer.inputs))]
        kept_uses = [use for use in old.uses() if use.node in leading]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        for use in kept_uses:
            use.node.replace_input_with(use.idx, old)

        name = self.give_up_name(old)
        new.name = name
        new.type = old.type
        new.shape = old.shape
        new.doc_string = old.doc_string
        self.values[name] = new
        self.prune(old)

    def give_up_name(self, value: Value) -> str:
        """Give a value a made-up name, and return its former name for another value to take."""
        name = name_of(value)
        value.name = self.fresh_name()
        self.namer.hand_on(name, name_of(value))
        return name

    def rename_like(self, value: Value, node: ir.Node | None) -> None:
        """Let the node that makes `value` carry on under the name of the node that it replaces."""
        producer = value.producer()
        if node is not None and node.name and producer is not None:
            producer.name = node.name
            node.name = self.fresh_name()

    def prune(self, value: Value) -> None:
        """Remove the nodes that only served a value that is no longer used, so that use counts stay true."""
        pending = [value]
        while pending:
            node = pending.pop().producer()
            if node is None or node.graph is None:
                continue
            if not any(result.uses() or result.is_graph_output() for result in node.outputs):
                pending += walk.present(node.inputs)
                node.graph.remove(node, safe=True)

    def finish(self) -> onnx.ModelProto:
        """Sort the nodes, remove what is unused, and serialize the model. Editing may go on afterwards."""
        self.graph.sort()
        RemoveUnusedNodesPass()(self.model)
        for value, default in self.defaults.items():
            value.const_value = default
            self.graph.register_initializer(value)
        proto = serialized.serialize(self.model)
        self._take_defaults()
        return proto
