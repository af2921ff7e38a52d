"""Adds and replaces nodes in a graph."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from bitwright.graph.tensors import INLINE_BYTES, read_tensor, store_tensor
from bitwright.records import Array
from bitwright.support.scratch import Scratch

T = TypeVar("T")
Value = ir.Value
Operand = ir.Value | Array | np.generic | None
MICROSOFT = "com.microsoft"


def ints(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


def users(value: Value) -> list[ir.Node]:
    return list(dict.fromkeys(use.node for use in value.uses()))


def sole_user(value: Value) -> ir.Node | None:
    """The node that reads a value, if nothing else does and it is in the same graph."""
    uses = list(value.uses())
    if len(uses) == 1 and not value.is_graph_output() and uses[0].node.graph is value.graph:
        return uses[0].node
    return None


def is_op(node: ir.Node | None, *kinds: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in kinds


def operand(node: ir.Node, index: int) -> Value:
    value = node.inputs[index]
    assert value is not None
    return value


def other_operand(node: ir.Node, value: Value) -> Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def attribute(node: ir.Node, name: str, default: T) -> T:
    return cast(T, node.attributes[name].value) if name in node.attributes else default


def constant_shape(value: Value | None) -> tuple[int, ...] | None:
    if value is None or value.const_value is None:
        return None
    return tuple(value.const_value.shape.numpy())


def name_of(value: Value) -> str:
    assert value.name is not None
    return value.name


class Editor:
    """A model opened for change. New nodes may be added in any order; `finish` sorts and tidies."""

    def __init__(self, proto: onnx.ModelProto, scratch: Scratch, frugal: bool = False) -> None:
        self.model = ir.serde.deserialize_model(proto)
        self.graph = self.model.graph
        self.scratch = scratch
        self._frugal = frugal
        """Even quantized weights wait in the scratch store, and not in the graph."""
        self.values = ir.convenience.create_value_mapping(self.graph)
        self.scope = self.graph
        """The graph that takes new nodes."""
        self._taken = {*self.values, *(node.name for node in self.nodes())}
        self._numbers = itertools.count()
        self.chains: list[tuple[int, list[Value]]] = []
        self._made: dict[Hashable, Any] = {}
        self.defaults = self._take_defaults()
        """The inputs that have a default value. Until `finish`, they are inputs like any other."""

    def _take_defaults(self) -> dict[Value, ir.TensorProtocol]:
        """A caller may override a default, so no rewrite may take it for a constant."""
        defaults = {value: value.const_value for value in self.graph.inputs if value.const_value is not None}
        for value in defaults:
            self.graph.initializers.pop(name_of(value))
            value.const_value = None
        return defaults

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def nodes(self) -> Iterator[ir.Node]:
        """A snapshot of all nodes at any depth. New nodes go beside the one last yielded."""
        for node in list(self.graph.all_nodes()):
            if node.graph is not None:
                self.scope = node.graph
                yield node
        self.scope = self.graph

    def fresh_name(self) -> str:
        return next(name for number in self._numbers if (name := f"q{number}") not in self._taken)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    def array(self, value: Value) -> Array:
        assert value.const_value is not None
        return read_tensor(value.const_value, self.scratch)

    def assign(self, value: Value, array: Array) -> None:
        value.const_value = tensor = store_tensor(array, self.scratch)
        value.shape, value.dtype = ir.Shape(array.shape), tensor.dtype

    def initializer(self, tensor: ir.TensorProtocol) -> Value:
        value = ir.Value(name=self.fresh_name(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def zero_point(self, *shape: int) -> Value:
        """For int8 weights. With `session.x64quantprecision=1`, a shared or absent one fails to load."""
        return self.initializer(ir.Tensor(np.zeros(shape, np.int8)))

    def stored(self, array: Array) -> Value:
        return self.initializer(store_tensor(array, self.scratch))

    def constant(self, array: Array | np.generic) -> Value:
        """An initializer. Small equal ones are shared."""
        data = np.asarray(array, order="C")
        if data.nbytes >= INLINE_BYTES:
            return self.stored(data) if self._frugal else self.initializer(ir.Tensor(data))
        return self.once((data.dtype, data.shape, data.tobytes()), lambda: self.initializer(ir.Tensor(data)))

    def deferred(self, size: int) -> Callable[[Array], Value]:
        """Stores constants that take the room of `size` weights to unfold. `folding.spread` holds them."""
        held: list[Value] = []
        self.chains.append((size, held))

        def store(array: Array) -> Value:
            held.append(self.stored(array) if self._frugal else self.initializer(ir.Tensor(array)))
            return held[-1]

        return store

    def node(self, kind: str, inputs: Sequence[Operand], outputs: int, domain: str, **attrs: Any) -> ir.Node:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        made = [ir.Value(name=self.fresh_name()) for _ in range(outputs)]
        node = ir.node(kind, values, attrs, domain=domain, outputs=made, name=made[0].name)
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        self.scope.append(node)
        return node

    def op(self, kind: str, *inputs: Operand, domain: str = "", **attrs: Any) -> Value:
        return self.node(kind, inputs, 1, domain, **attrs).outputs[0]

    def reshape(self, value: Value, *shape: int) -> Value:
        return self.op("Reshape", value, ints(*shape))

    def cast(self, value: Operand, to: ir.DataType = ir.DataType.FLOAT) -> Value:
        return self.op("Cast", value, to=int(to))

    def reduce(self, kind: str, value: Value, *axes: int) -> Value:
        return (
            self.op(kind, value, ints(*axes)) if self.opset >= 18 else self.op(kind, value, axes=list(axes))
        )

    def replace(self, old: Value, new: Value) -> None:
        """Give `new` the uses, name and type of `old`. The two nodes that lead to `new` may read `old`."""
        last = new.producer()
        leading = [last, *(x.producer() for x in (last.inputs if last else ()) if x is not None)]
        kept = [use for use in old.uses() if use.node in leading]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        for use in kept:
            use.node.replace_input_with(use.idx, old)
        name = name_of(old)
        old.name = self.fresh_name()
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        self.values[name] = new
        self.prune(old)

    def rename_like(self, value: Value, node: ir.Node | None) -> None:
        """Let the node behind `value` carry on under the name of the node that it replaces."""
        if node is not None and node.name and (producer := value.producer()):
            producer.name, node.name = node.name, self.fresh_name()

    def prune(self, value: Value) -> None:
        """Remove what only served a value that is no longer used, so that use counts stay true."""
        pending = [value]
        while pending:
            node = pending.pop().producer()
            if (
                node
                and node.graph is not None
                and not any(v.uses() or v.is_graph_output() for v in node.outputs)
            ):
                pending += [v for v in node.inputs if v is not None]
                node.graph.remove(node, safe=True)

    def finish(self) -> onnx.ModelProto:
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        proto = ir.serde.serialize_model(self.model)
        for value, default in self.defaults.items():
            tensor = proto.graph.initializer.add()
            ir.serde.serialize_tensor_into(tensor, default)
            tensor.name = name_of(value)
        weights = {tensor.name for tensor in proto.graph.initializer}
        described = [info for info in proto.graph.value_info if info.name not in weights]
        del proto.graph.value_info[:]
        proto.graph.value_info.extend(described)
        return proto
