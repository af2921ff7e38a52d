"""A model as one ONNX TreeEnsembleRegressor and its link function."""

import json
from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bitwright._version import __version__
from bitwright.boost.categories import are_numbers, warn
from bitwright.boost.native import Array
from bitwright.boost.trees import CATEGORICAL, LINKS, MISSING_LEFT, Ensemble, Schema, Tree, round_down

_RESOLUTION = 1e-3  # chosen by hand: the largest step of a float32 prediction, as a share of their range
# A node's fields, in order. Each is one attribute of the operator, a list over all nodes.
_NODE_FIELDS = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"


def _numbered(schema: Schema) -> dict[int, Array]:
    """For each feature whose categories are numbers, yet not their own codes: the number of each code."""
    coded = ((at, levels) for at, levels in schema.levels if at not in schema.literal)
    return {at: np.array(levels, np.float64) for at, levels in coded if are_numbers(levels)}


def _whole_columns(ensemble: Ensemble) -> dict[int, int]:
    """For each feature given as codes, whose fraction is dropped: the added column of its whole part.

    Where the categories are known to be numbers, any other number is a category that training did not see.
    """
    tested = {int(at) for tree in ensemble.trees for at in tree.feature[tree.kind == CATEGORICAL]}
    exact = {at for at, levels in ensemble.schema.levels if are_numbers(levels)}
    return {at: column for column, at in enumerate(sorted(tested - exact), len(ensemble.schema.names))}


def _constant(name: str, value: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _append_whole_parts(features: list[int], dtype: type) -> list[NodeProto]:
    """From `features` to `columns`, which end with these features rounded towards 0."""
    return [
        _constant("coded", np.array(features, np.int64)),
        _constant("one", np.ones((), dtype)),
        helper.make_node("Gather", ["features", "coded"], ["codes"], axis=1),
        helper.make_node("Mod", ["codes", "one"], ["fractions"], fmod=1),
        helper.make_node("Sub", ["codes", "fractions"], ["whole_parts"]),
        helper.make_node("Concat", ["features", "whole_parts"], ["columns"], axis=1),
    ]


def _add_tree(
    tree: Tree,
    number: int,
    output: int,
    numbered: dict[int, Array],
    whole_columns: dict[int, int],
    fields: dict[str, Any],
) -> None:
    """Nodes are numbered depth first, with the right child next. A set of categories is a chain of tests."""
    rows: list[list[Any]] = []
    pending: list[tuple[int, range]] = [(0 if len(tree.left) else -1, range(0))]
    while pending:
        node, parents = pending.pop()
        first = len(rows)
        for parent in parents:
            rows[parent][5] = first
        if node < 0:
            rows.append([number, first, "LEAF", 0, 0.0, 0, 0, 0])
            for name, value in (("treeids", number), ("nodeids", first), ("ids", output)):
                fields[f"target_{name}"].append(value)
            fields["target_weights"].append(float(tree.value[~node]))
            continue
        feature, missing_left = int(tree.feature[node]), int(tree.kind[node] == MISSING_LEFT)
        mode, values = "BRANCH_LEQ", [float(tree.threshold[node])]
        if tree.kind[node] == CATEGORICAL:
            codes = tree.categories(node)
            members = (
                numbered[feature][codes[codes < len(numbered[feature])]] if feature in numbered else codes
            )
            mode, values = "BRANCH_EQ", members.astype(np.float64).tolist() or [float("nan")]
            feature = whole_columns.get(feature, feature)
        for at, cut in enumerate(values, first):
            rows.append([number, at, mode, feature, cut, 0, at + 1, missing_left])
        pending += [(int(tree.left[node]), range(first, len(rows))), (int(tree.right[node]), range(0))]
    for name, column in zip(_NODE_FIELDS.split(), zip(*rows, strict=True), strict=True):
        fields[f"nodes_{name}"] += column


def _offset(ensemble: Ensemble) -> float:
    """The level of a quantity so far from zero that float32 would lose the trees' steps; or else 0."""
    if ensemble.schema.classes or ensemble.outputs > 1:
        return 0.0
    middle, spread = (
        float(np.median(ensemble.trees[0].value)),
        sum(np.ptp(tree.value) for tree in ensemble.trees),
    )
    return middle if abs(middle) * 2.0**-23 * len(ensemble.trees) > _RESOLUTION * spread > 0 else 0.0


def to_onnx(ensemble: Ensemble) -> ModelProto:
    """From `features` (row, feature) to `prediction` (row, output). Each is float32 if that is enough."""
    schema, offset, numbered = ensemble.schema, _offset(ensemble), _numbered(ensemble.schema)
    fields: dict[str, Any] = defaultdict(list, n_targets=ensemble.outputs)
    whole_columns = _whole_columns(ensemble)
    for number, tree in enumerate(ensemble.trees):
        shifted = tree if number else replace(tree, value=tree.value - offset)
        _add_tree(shifted, number, number % ensemble.outputs, numbered, whole_columns, fields)
    cuts = np.array(fields.pop("nodes_values"))
    with np.errstate(over="ignore"):
        fine = [
            *schema.float64,
            *(at for at, own in numbered.items() if len(set(own.astype("f4"))) < len(own)),
        ]
        rounded = np.where(
            np.array(fields["nodes_modes"]) == "BRANCH_EQ", cuts.astype("f4"), round_down(cuts)
        )
    if fine:
        warn(f"The ONNX model takes float64 features, since {schema.names[fine[0]]!r} needs their digits.")
        fields["nodes_values_as_tensor"] = numpy_helper.from_array(cuts)
        fields["target_weights_as_tensor"] = numpy_helper.from_array(np.array(fields.pop("target_weights")))
    else:
        fields["nodes_values"] = rounded.tolist()
    nodes = []
    columns = "features"
    if whole_columns:
        nodes += _append_whole_parts(list(whole_columns), np.float64 if fine else np.float32)
        columns = "columns"
    nodes.append(
        helper.make_node("TreeEnsembleRegressor", [columns], ["scores"], domain="ai.onnx.ml", **fields)
    )
    if offset:
        warn("The ONNX model returns float64, since its predictions need more digits than float32 has.")
        nodes += [
            helper.make_node("Cast", ["scores"], ["steps"], to=TensorProto.DOUBLE),
            _constant("offset", np.array(offset)),
            helper.make_node("Add", ["steps", "offset"], ["sums"]),
        ]
    nodes.append(
        helper.make_node(LINKS.get(ensemble.objective, "Identity"), nodes[-1].output, ["prediction"])
    )
    takes, gives = (TensorProto.DOUBLE if wide else TensorProto.FLOAT for wide in (fine, offset))
    graph = helper.make_graph(
        nodes,
        "boosted_trees",
        [helper.make_tensor_value_info("features", takes, ["rows", len(schema.names)])],
        [helper.make_tensor_value_info("prediction", gives, ["rows", ensemble.outputs])],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=8, producer_name="bitwright", producer_version=__version__
    )
    helper.set_model_props(model, {"bitwright.boost.schema": json.dumps(asdict(schema))})
    return model
