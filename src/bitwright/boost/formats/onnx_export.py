"""A model as one ONNX TreeEnsembleRegressor and its link function."""

import json
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bitwright._version import __version__
from bitwright.boost.arrays import Array
from bitwright.boost.distributed.collectives import warn_once
from bitwright.boost.schema import Schema, are_numbers
from bitwright.boost.trees import CATEGORICAL, LINKS, MISSING_LEFT, Ensemble, Tree, round_down

# The largest step of a float32 prediction, as a share of the predictions' range. Set by hand.
_RESOLUTION = 1e-3
_FLOAT32_EPSILON = 2.0**-23


@dataclass(slots=True)
class _Node:
    """One of the operator's nodes, which is a test or a leaf."""

    tree: int
    number: int  # within its tree
    mode: str
    column: int = 0
    value: float = 0.0
    if_true: int = 0
    if_false: int = 0
    missing_is_true: int = 0


class _Target(NamedTuple):
    """What a leaf adds to an output."""

    tree: int
    node: int
    output: int
    weight: float


class _TreeTable:
    """The nodes and leaves of all trees, as the operator lists them.

    Attributes:
        category_numbers: For each feature whose categories are numbers, yet not their own codes: (code) the
            number of each.
        whole_columns: For each feature that is given as codes, whose fraction is dropped: the added column
            that holds its whole part.
    """

    def __init__(self, ensemble: Ensemble, offset: float) -> None:
        self.category_numbers = _category_numbers(ensemble.schema)
        self.whole_columns = _whole_columns(ensemble)
        self.nodes: list[_Node] = []
        self.targets: list[_Target] = []
        first, *others = ensemble.trees
        shifted = replace(first, value=first.value - offset)
        for number, tree in enumerate([shifted, *others]):
            self._add_tree(tree, number, number % ensemble.outputs)

    def _add_tree(self, tree: Tree, number: int, output: int) -> None:
        """Number the nodes depth first, right child first. A set of categories is a chain of tests."""
        nodes: list[_Node] = []
        root = 0 if len(tree.left) else ~0
        pending: list[tuple[int, list[_Node]]] = [(root, [])]  # a child, and the tests that jump to it
        while pending:
            child, parents = pending.pop()
            first = len(nodes)
            for parent in parents:
                parent.if_true = first
            if child < 0:
                nodes.append(_Node(number, first, "LEAF"))
                self.targets.append(_Target(number, first, output, float(tree.value[~child])))
                continue
            mode, column, values = self._tests(tree, child)
            missing_is_true = int(tree.kind[child] == MISSING_LEFT)
            for place, value in enumerate(values, start=first):
                nodes.append(
                    _Node(
                        number,
                        place,
                        mode,
                        column,
                        value,
                        if_false=place + 1,
                        missing_is_true=missing_is_true,
                    )
                )
            pending.append((int(tree.left[child]), nodes[first:]))
            pending.append((int(tree.right[child]), []))
        self.nodes += nodes

    def _tests(self, tree: Tree, node: int) -> tuple[str, int, list[float]]:
        """Return a split's mode, the column that it reads, and the values that send a row left."""
        feature = int(tree.feature[node])
        if tree.kind[node] != CATEGORICAL:
            return "BRANCH_LEQ", feature, [float(tree.threshold[node])]
        members = tree.categories(node)
        if feature in self.category_numbers:
            numbers = self.category_numbers[feature]
            members = numbers[members[members < len(numbers)]]
        values = members.astype(np.float64).tolist() or [float("nan")]  # nothing equals NaN
        return "BRANCH_EQ", self.whole_columns.get(feature, feature), values

    def operator(self, source: str, outputs: int, in_float64: bool) -> NodeProto:
        """Make the TreeEnsembleRegressor, from the tensor named `source` to `scores`."""
        modes = [node.mode for node in self.nodes]
        values = np.array([node.value for node in self.nodes])
        weights = [target.weight for target in self.targets]
        attributes: dict[str, object] = {
            "n_targets": outputs,
            "nodes_treeids": [node.tree for node in self.nodes],
            "nodes_nodeids": [node.number for node in self.nodes],
            "nodes_modes": modes,
            "nodes_featureids": [node.column for node in self.nodes],
            "nodes_truenodeids": [node.if_true for node in self.nodes],
            "nodes_falsenodeids": [node.if_false for node in self.nodes],
            "nodes_missing_value_tracks_true": [node.missing_is_true for node in self.nodes],
            "target_treeids": [target.tree for target in self.targets],
            "target_nodeids": [target.node for target in self.targets],
            "target_ids": [target.output for target in self.targets],
        }
        if in_float64:
            attributes["nodes_values_as_tensor"] = numpy_helper.from_array(values)
            attributes["target_weights_as_tensor"] = numpy_helper.from_array(np.array(weights))
        else:
            with np.errstate(over="ignore"):
                rounded = np.where(
                    np.array(modes) == "BRANCH_EQ", values.astype(np.float32), round_down(values)
                )
            attributes["nodes_values"] = rounded.tolist()
            attributes["target_weights"] = weights
        operator = helper.make_node("TreeEnsembleRegressor", [source], ["scores"], domain="ai.onnx.ml")
        operator.attribute.extend(
            helper.make_attribute(name, attributes[name]) for name in sorted(attributes)
        )
        return operator


def _category_numbers(schema: Schema) -> dict[int, Array]:
    return {
        feature: np.array(categories, np.float64)
        for feature, categories in schema.levels
        if feature not in schema.literal and are_numbers(categories)
    }


def _whole_columns(ensemble: Ensemble) -> dict[int, int]:
    tested: set[int] = set()
    for tree in ensemble.trees:
        tested.update(tree.feature[tree.kind == CATEGORICAL].tolist())
    # Where the categories are known to be numbers, any other number is a category that training did not see.
    exact = {feature for feature, categories in ensemble.schema.levels if are_numbers(categories)}
    first_added = len(ensemble.schema.names)
    return {feature: column for column, feature in enumerate(sorted(tested - exact), start=first_added)}


def _float64_features(schema: Schema, category_numbers: dict[int, Array]) -> list[int]:
    """List the features whose thresholds or categories float32 cannot tell apart."""
    features = list(schema.float64)
    for feature, numbers in category_numbers.items():
        with np.errstate(over="ignore"):
            if len(set(numbers.astype(np.float32))) < len(numbers):
                features.append(feature)
    return features


def _offset(ensemble: Ensemble) -> float:
    """Return the level of a quantity so far from zero that float32 would lose the trees' steps; or else 0."""
    if ensemble.schema.classes or ensemble.outputs > 1:
        return 0.0
    level = float(np.median(ensemble.trees[0].value))
    spread = sum(np.ptp(tree.value) for tree in ensemble.trees)
    round_off = abs(level) * _FLOAT32_EPSILON * len(ensemble.trees)
    return level if round_off > _RESOLUTION * spread > 0 else 0.0


def _constant(name: str, value: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _append_whole_parts(features: list[int], dtype: type) -> list[NodeProto]:
    """Make the nodes from `features` to `columns`, which end with these features rounded towards 0."""
    return [
        _constant("coded", np.array(features, np.int64)),
        _constant("one", np.ones((), dtype)),
        helper.make_node("Gather", ["features", "coded"], ["codes"], axis=1),
        helper.make_node("Mod", ["codes", "one"], ["fractions"], fmod=1),
        helper.make_node("Sub", ["codes", "fractions"], ["whole_parts"]),
        helper.make_node("Concat", ["features", "whole_parts"], ["columns"], axis=1),
    ]


def _add_offset(offset: float) -> list[NodeProto]:
    """Make the nodes from `scores` to `sums`, in float64."""
    return [
        helper.make_node("Cast", ["scores"], ["steps"], to=TensorProto.DOUBLE),
        _constant("offset", np.array(offset)),
        helper.make_node("Add", ["steps", "offset"], ["sums"]),
    ]


def to_onnx(ensemble: Ensemble) -> ModelProto:
    """Convert a model to ONNX.

    Returns:
        A model from `features` (row, feature) to `prediction` (row, output). Each is float32 if that is
        enough. Otherwise it is float64, and a warning says so.
    """
    schema = ensemble.schema
    offset = _offset(ensemble)
    table = _TreeTable(ensemble, offset)
    float64_features = _float64_features(schema, table.category_numbers)
    if float64_features:
        name = schema.names[float64_features[0]]
        warn_once(f"The ONNX model takes float64 features, since {name!r} needs their digits.")
    input_dtype = np.float64 if float64_features else np.float32

    nodes = []
    source = "features"
    if table.whole_columns:
        nodes += _append_whole_parts(list(table.whole_columns), input_dtype)
        source = "columns"
    nodes.append(table.operator(source, ensemble.outputs, in_float64=bool(float64_features)))
    output_type = TensorProto.FLOAT
    if offset:
        warn_once("The ONNX model returns float64, since its predictions need more digits than float32 has.")
        nodes += _add_offset(offset)
        output_type = TensorProto.DOUBLE
    nodes.append(
        helper.make_node(LINKS.get(ensemble.objective, "Identity"), nodes[-1].output, ["prediction"])
    )

    input_type = helper.np_dtype_to_tensor_dtype(np.dtype(input_dtype))
    graph = helper.make_graph(
        nodes,
        "boosted_trees",
        [helper.make_tensor_value_info("features", input_type, ["rows", len(schema.names)])],
        [helper.make_tensor_value_info("prediction", output_type, ["rows", ensemble.outputs])],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=8, producer_name="bitwright", producer_version=__version__
    )
    helper.set_model_props(model, {"bitwright.boost.schema": json.dumps(asdict(schema))})
    return model
