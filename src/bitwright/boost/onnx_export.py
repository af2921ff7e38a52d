"""A model as one ONNX TreeEnsembleRegressor and its link function."""

import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from bitwright._version import __version__
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Ensemble, Tree

_LINKS = {"binary": "Sigmoid", "multiclass": "Softmax", "poisson": "Exp", "tweedie": "Exp"}
# A node's fields, in order. Each is one attribute of the operator, a list over all nodes.
_NODE_FIELDS = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"


def _round_down(threshold: float) -> float:
    """The largest float32 at or below the threshold, which divides float32 values just as it does."""
    with np.errstate(over="ignore"):
        nearest = np.float32(threshold)
    return float(np.nextafter(nearest, np.float32(-np.inf)) if float(nearest) > threshold else nearest)


def _add_tree(tree: Tree, number: int, output: int, fields: dict[str, list[Any]]) -> None:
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
        if tree.kind[node] == CATEGORICAL:
            mode, values = "BRANCH_EQ", [float(each) for each in tree.categories(node)] or [float("nan")]
        else:
            mode, values = "BRANCH_LEQ", [_round_down(float(tree.threshold[node]))]
        feature, missing_left = int(tree.feature[node]), int(tree.kind[node] == MISSING_LEFT)
        for at, cut in enumerate(values, first):
            rows.append([number, at, mode, feature, cut, 0, at + 1, missing_left])
        pending += [(int(tree.left[node]), range(first, len(rows))), (int(tree.right[node]), range(0))]
    for name, column in zip(_NODE_FIELDS.split(), zip(*rows, strict=True), strict=True):
        fields[f"nodes_{name}"] += column


def to_onnx(ensemble: Ensemble) -> ModelProto:
    """Input `features` is float32 (row, feature), and output `prediction` is float32 (row, output)."""
    fields: dict[str, Any] = defaultdict(list)
    fields["n_targets"] = ensemble.outputs
    for number, tree in enumerate(ensemble.trees):
        _add_tree(tree, number, number % ensemble.outputs, fields)
    trees = helper.make_node("TreeEnsembleRegressor", ["features"], ["scores"], domain="ai.onnx.ml", **fields)
    link = helper.make_node(_LINKS.get(ensemble.objective, "Identity"), ["scores"], ["prediction"])
    graph = helper.make_graph(
        [trees, link],
        "boosted_trees",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, ["rows", len(ensemble.schema.names)])],
        [helper.make_tensor_value_info("prediction", TensorProto.FLOAT, ["rows", ensemble.outputs])],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=8, producer_name="bitwright", producer_version=__version__
    )
    helper.set_model_props(model, {"bitwright.boost.schema": json.dumps(asdict(ensemble.schema))})
    return model
