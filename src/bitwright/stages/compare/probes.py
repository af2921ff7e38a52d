"""Looks at the tensors inside a model, as its file spells them out, in little memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from bitwright.backends import REFERENCE, Mode, Session
from bitwright.backends.base import Shape
from bitwright.graph.editor import TO_THE_END, Editor, Value, ints, name_of
from bitwright.records import Array, Tensors
from bitwright.support.scratch import Scratch

_PROBED_TYPES = (
    ir.DataType.FLOAT,
    ir.DataType.FLOAT16,
    ir.DataType.DOUBLE,
    ir.DataType.UINT8,
    ir.DataType.INT8,
)
_NOT_DATA = ("Shape", "Size")
_SLICE_HAS_STEPS_SINCE = 10  # an opset
_PURE_INITIALIZERS_SINCE = 4  # an IR version. Before it, an initializer had to be an input too


@dataclass(frozen=True)
class Step:
    """A node whose results depend on the inputs' values. Tensors are given by name."""

    name: str
    op: str
    reads: tuple[str, ...]
    """Its inputs, and all that its subgraphs read."""
    outputs: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Sampler:
    """A run of a model, whose result has a strided sample of some tensors beside the model's outputs."""

    session: Session
    keys: Mapping[str, str]
    """From a tensor's name to that of its sample in a result."""
    strides_due: Mapping[str, Shape]
    """Those of the tensors that the session gives whole."""

    def __call__(self, inputs: Tensors) -> Tensors:
        result = self.session(inputs)
        for name, strides in self.strides_due.items():
            key = self.keys[name]
            index = tuple(slice(None, None, stride) for stride in strides)
            result[key] = result[key][index].copy()
        return result

    def samples(self, result: Tensors) -> dict[str, Array]:
        """Pick the samples out of a result, by their tensors' names."""
        return {name: result[key] for name, key in self.keys.items()}


class Prober:
    """Opens one model with probes in it. Nothing is fused or folded, so this is not what a user would run.

    Attributes:
        steps: The nodes whose results depend on the inputs' values, each after those that it reads from.
        outputs: The names of the model's outputs.
    """

    def __init__(self, model: onnx.ModelProto, scratch: Scratch) -> None:
        self._model = model
        self._scratch = scratch
        editor = Editor(model, scratch)
        self.steps = _steps(editor)
        self.outputs = [name_of(output) for output in editor.graph.outputs]
        self._probed = self._tensors_of_probed_types(editor)

    def shapes(self, inputs: Tensors) -> dict[str, Shape]:
        """Run the model once, and return the shape of each tensor that can be probed, in the steps' order."""
        editor = Editor(self._model, self._scratch)
        keys = _add_probes(editor, self._probed, lambda value: editor.op("Shape", value))
        result = self._open(editor)(inputs)
        return {name: tuple(result[key].tolist()) for name, key in keys.items()}

    def sampler(self, strides: Mapping[str, Shape]) -> Sampler:
        """Open the model so that it gives a sample of each named tensor, with a stride for each axis."""
        editor = Editor(self._model, self._scratch)
        if editor.opset < _SLICE_HAS_STEPS_SINCE:
            keys = _add_probes(editor, strides, lambda value: editor.op("Identity", value))
            return Sampler(self._open(editor), keys, strides_due=strides)
        keys = _add_probes(editor, strides, lambda value: _strided(editor, value, strides[name_of(value)]))
        return Sampler(self._open(editor), keys, strides_due={})

    def _tensors_of_probed_types(self, editor: Editor) -> list[str]:
        """A file need not give its tensors' types, but the runtime tells those of outputs."""
        names: list[str] = []
        for step in self.steps:
            names += step.outputs
        editor.graph.outputs.extend(editor.values[name] for name in names if name not in self.outputs)
        ports = self._open(editor).outputs
        return [name for name in names if ports[name].element_type in _PROBED_TYPES]

    def _open(self, editor: Editor) -> Session:
        editor.model.ir_version = max(editor.model.ir_version, _PURE_INITIALIZERS_SINCE)
        return REFERENCE.load(editor.finish(), self._scratch, Mode.AS_WRITTEN)


def strides_for(shape: Shape, most_values: int) -> Shape:
    """Find strides that leave at most so many of a tensor's values.

    They are odd, since axes are often powers of two.
    """
    strides = [1] * len(shape)
    kept = list(shape)
    while math.prod(kept) > most_values:
        longest = kept.index(max(kept))
        strides[longest] += 2
        kept[longest] = math.ceil(shape[longest] / strides[longest])
    return tuple(strides)


def _steps(editor: Editor) -> list[Step]:
    editor.graph.sort()  # some tools leave a node ahead of what it reads
    varying = {name_of(value) for value in editor.graph.inputs if value not in editor.defaults}
    steps = []
    for node in editor.graph:
        reads = tuple(name_of(value) for value in _values_read_by(node))
        if node.op_type in _NOT_DATA or varying.isdisjoint(reads):
            continue
        outputs = tuple(output.name for output in node.outputs if output.name)
        steps.append(Step(node.name or "", node.op_type, reads, outputs))
        varying.update(outputs)
    return steps


def _values_read_by(node: ir.Node) -> Iterator[Value]:
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            subgraph = attribute.as_graph()
            for inner in subgraph:
                yield from _values_read_by(inner)
            yield from subgraph.outputs


def _add_probes(editor: Editor, names: Iterable[str], probe: Callable[[Value], Value]) -> dict[str, str]:
    """Give each named tensor a node that `probe` adds, and return the names of these new outputs.

    A probe goes right after the node that makes its tensor, so that the runtime can free the tensor soon.
    """
    keys = {}
    for name in names:
        tensor = editor.values[name]
        result = probe(tensor)
        maker = tensor.producer()
        probe_node = result.producer()
        assert maker is not None and probe_node is not None
        editor.graph.insert_after(maker, probe_node)
        editor.graph.outputs.append(result)
        keys[name] = name_of(result)
    return keys


def _strided(editor: Editor, tensor: Value, strides: Shape) -> Value:
    axes = range(len(strides))
    starts = [0 for _ in axes]
    ends = [TO_THE_END for _ in axes]
    return editor.op("Slice", tensor, ints(*starts), ints(*ends), ints(*axes), ints(*strides))
