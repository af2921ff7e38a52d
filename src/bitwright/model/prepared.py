"""A model whose graphs are ready to be measured and rewritten."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir

from bitwright.backends import REFERENCE, Backend, Mode, Session
from bitwright.graph import branches, parts, serialized, walk
from bitwright.graph.passes.noise import freeze
from bitwright.graph.tensors import read_tensor
from bitwright.model.drivers.base import Driver, Role
from bitwright.model.model import Model
from bitwright.records import Array, Layer, Run, Tensors
from bitwright.support.scratch import Scratch


@dataclass(frozen=True, eq=False)
class PreparedGraph:
    """One graph in float32, with its role's prefix on its tensors' names."""

    role: Role
    proto: onnx.ModelProto
    """What the teacher-forced pass runs of it. The stages measure this."""
    whole: onnx.ModelProto | None
    """All of it, with a merged decoder's branches side by side. None if that is `proto`."""
    reference: onnx.ModelProto
    """What `proto` is compared with: the user's own nodes, with fixed noise for any random draws."""
    original: onnx.ModelProto
    """As the user's file has it."""
    is_merged: bool = False
    """Whether that is a merged decoder."""

    @cached_property
    def view(self) -> ir.Model:
        """`proto`, opened for reading. All callers share it, so none may change it."""
        return serialized.view(self.proto)

    def to_rewrite(self) -> onnx.ModelProto:
        """The whole graph, with the weights as the stages have left them."""
        if self.whole is None:
            return self.proto
        return serialized.with_initializers_of(self.whole, self.proto)

    def as_file(self, rewritten: onnx.ModelProto) -> onnx.ModelProto:
        """Give a rewritten `to_rewrite` the inputs, outputs and branches of the user's file."""
        if self.whole is None:
            return rewritten
        model = serialized.editable(rewritten)
        ends = walk.names([*model.graph.inputs, *model.graph.outputs])
        own_names = {name: name.removeprefix(self.role.prefix) for name in ends}
        parts.rename(model.graph, lambda name: own_names.get(name, name))
        if self.is_merged:
            branches.into_branches(model.graph, serialized.declared_outputs(self.original))
        return serialized.serialize(model)


@dataclass(frozen=True, eq=False)
class Prepared:
    """A model with its layers. Its large tensors are in the scratch store."""

    model: Model
    graphs: tuple[PreparedGraph, ...]
    scratch: Scratch
    layers: tuple[Layer, ...]
    """Of all graphs."""
    half: bool
    """Whether the user's model was in half precision, so that float16 storage loses nothing."""
    pinned: Mapping[str, str]
    """Why layers must stay in float, by their names."""
    products: tuple[Layer, ...] = ()
    """Attention's own. Those that a job offers a kernel join the layers."""
    masked: frozenset[str] = frozenset()
    """The outputs of each Softmax whose scores the data largely masks."""
    spared: frozenset[str] = frozenset()
    """The weights that multiply one row of each sample, where the original had them multiply all."""

    @property
    def driver(self) -> Driver:
        return self.model.driver

    @property
    def is_one_plain_graph(self) -> bool:
        """Whether the teacher-forced pass is all of the model: one graph, without a decoder's branches."""
        return all(graph.whole is None for graph in self.graphs)

    def layers_of(self, graph: PreparedGraph) -> list[Layer]:
        return [layer for layer in self.layers if layer.graph == graph.role.name]

    def graph_of(self, layer: Layer) -> PreparedGraph:
        return next(graph for graph in self.graphs if graph.role.name == layer.graph)

    def with_protos(self, edited: Sequence[onnx.ModelProto]) -> "Prepared":
        """A copy with one of these in place of each graph's `proto`."""
        graphs = [replace(graph, proto=proto) for graph, proto in zip(self.graphs, edited, strict=True)]
        return replace(self, graphs=tuple(graphs))

    @cached_property
    def _constants(self) -> dict[str, ir.TensorProtocol]:
        constants: dict[str, ir.TensorProtocol] = {}
        for graph in self.graphs:
            for model in filter(None, (graph.whole, graph.proto)):
                constants |= serialized.initializers(model)
        return constants

    def constant(self, name: str) -> Array:
        return read_tensor(self._constants[name], self.scratch)

    def matrix(self, layer: Layer) -> Array:
        """A layer's weights as [rows, columns]."""
        weights = np.empty(0) if layer.product else self.constant(layer.weight)
        return layer.to_matrix(weights)

    def feeds(self, graph: PreparedGraph, tensors: Tensors) -> Tensors:
        """The inputs of a graph's `proto`, from a batch's inputs and the results of the graphs before it."""
        feeds = self.driver.feeds(graph.role, tensors)
        return {graph.role.prefix + name: array for name, array in feeds.items()}

    def open(
        self, versions: Sequence[onnx.ModelProto], mode: Mode = Mode.SERVING, backend: Backend = REFERENCE
    ) -> Run:
        """Load the teacher-forced pass.

        Args:
            versions: For each graph, its `proto`, its `reference` or a rewrite of one.
            mode: What the sessions are for.
            backend: What runs them.

        Returns:
            A function from a batch's inputs to all outputs, but for those that one graph hands to another.
        """
        sessions = [backend.load(freeze(model, self.scratch), self.scratch, mode) for model in versions]
        handed_on: set[str] = set()
        for graph in self.graphs[:-1]:
            handed_on.update(serialized.output_names(graph.proto))

        def run(inputs: Tensors) -> Tensors:
            outputs = self._run_graphs(sessions, inputs)
            return {name: array for name, array in outputs.items() if name not in handed_on}

        return run

    def open_reference(self, mode: Mode | None = None) -> Run:
        """Load the teacher-forced pass of the float model that results are compared with."""
        return self.open([graph.reference for graph in self.graphs], mode or self.model.mode)

    def record_feeds(self, inputs: Tensors) -> list[Tensors]:
        """What each graph's `proto` is fed when the float model runs on a batch's inputs."""
        sessions = [REFERENCE.load(graph.reference, self.scratch, Mode.BRIEF) for graph in self.graphs[:-1]]
        tensors = {**inputs, **self._run_graphs(sessions, inputs)}
        return [self.feeds(graph, tensors) for graph in self.graphs]

    def _run_graphs(self, sessions: Sequence[Session], inputs: Tensors) -> Tensors:
        outputs: dict[str, Array] = {}
        for graph, session in zip(self.graphs, sessions, strict=False):
            outputs |= session(self.feeds(graph, {**inputs, **outputs}))
        return outputs
