"""Writes LightGBM's text format for models, version 4.

What LightGBM has no place for (class labels, the features' exact names) goes on a line of JSON after the
trees, which LightGBM skips.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.formats.lightgbm_parameters import lightgbm_objective
from bitwright.boost.schema import Label, Schema
from bitwright.boost.trees import Ensemble, NamedValues, Tree
from bitwright.tables.dates import DOTTED_DAY_FIRST

VERSION = 3
"""The version of our line of JSON."""
NAN_IS_MISSING = 8
"""A flag in LightGBM's `decision_type`, above the two of `Tree.kind`."""
# The keys of the lines that follow the trees.
SCHEMA_KEY = "bitwright"
PANDAS_KEY = "pandas_categorical"

# LightGBM splits names at spaces, and refuses JSON's punctuation in them.
_UNSAFE_IN_A_NAME = re.compile(r'[\s\x00-\x1f\ud800-\udfff",:\[\]{}=]')


def to_text(ensemble: Ensemble, version: int = VERSION) -> str:
    """Return a model as text, which both LightGBM and `from_text` read."""
    trees = [_tree_text(number, tree) for number, tree in enumerate(ensemble.trees)]
    schema = json.dumps({"version": version, **asdict(ensemble.schema)})
    categories = json.dumps(_pandas_categories(ensemble.schema))
    sections = [
        _header_text(ensemble, trees),
        *trees,
        "end of trees\n\n",
        # A file may end with the parameters, so the schema stands before them, where no cut can go unseen.
        f"{SCHEMA_KEY}:{schema}\n\n",
        _parameters_text(ensemble.parameters),
        f"{PANDAS_KEY}:{categories}\n",
    ]
    return "".join(sections)


def to_version_2_text(ensemble: Ensemble) -> str:
    """Return what version 2 wrote for this model. That version's checkpoints hold a hash of it."""
    trees = tuple(replace(tree, shrinkage=1.0) for tree in ensemble.trees)
    dates = []
    for feature, order in ensemble.schema.dates:
        stored_order = "" if order == DOTTED_DAY_FIRST else order
        dates.append((feature, stored_order))
    schema = replace(ensemble.schema, dates=tuple(dates))
    return to_text(replace(ensemble, trees=trees, schema=schema, parameters=()), version=2)


def _header_text(ensemble: Ensemble, trees: Sequence[str]) -> str:
    names = _lightgbm_names(ensemble.schema.names)
    return (
        "tree\n"
        "version=v4\n"
        f"num_class={ensemble.outputs}\n"
        f"num_tree_per_iteration={ensemble.outputs}\n"
        "label_index=0\n"
        f"max_feature_idx={len(names) - 1}\n"
        f"{_objective_line(ensemble)}"
        f"feature_names={' '.join(names)}\n"
        f"feature_infos={' '.join(['none'] * len(names))}\n"
        f"tree_sizes={' '.join(str(len(tree)) for tree in trees)}\n\n"
    )


def _objective_line(ensemble: Ensemble) -> str:
    if ensemble.objective == "custom":
        return ""
    if ensemble.objective == "binary":
        return "objective=binary sigmoid:1\n"
    if ensemble.objective == "multiclass":
        return f"objective=multiclass num_class:{ensemble.outputs}\n"
    return f"objective={lightgbm_objective(ensemble.objective)}\n"


def _lightgbm_names(names: tuple[str, ...]) -> list[str]:
    safe_names = [_UNSAFE_IN_A_NAME.sub("_", name) or "_" for name in names]
    if len(set(safe_names)) == len(safe_names):
        return safe_names
    return [f"{name}_{index}" for index, name in enumerate(safe_names)]


def _array_line(name: str, values: Array) -> str:
    return f"{name}={' '.join(map(repr, values.tolist()))}\n"


def _tree_text(number: int, tree: Tree) -> str:
    leaf_sums = np.stack([tree.value * tree.weight, tree.weight, tree.count], axis=1)
    weighted_value, weight, count = tree.totals(leaf_sums)[: len(tree.left)].T
    arrays = {
        "split_feature": tree.feature,
        "split_gain": tree.gain,
        "threshold": tree.threshold,
        "decision_type": tree.kind | NAN_IS_MISSING,
        "left_child": tree.left,
        "right_child": tree.right,
        "leaf_value": tree.value,
        "leaf_weight": tree.weight,
        "leaf_count": tree.count,
        "internal_value": np.divide(weighted_value, weight, out=np.zeros_like(weight), where=weight > 0),
        "internal_weight": weight,
        "internal_count": count.astype(np.int64),
    }
    sets = len(tree.set_bounds) - 1
    if sets:
        arrays["cat_boundaries"] = tree.set_bounds
        arrays["cat_threshold"] = tree.set_words
    lines = "".join(_array_line(name, values) for name, values in arrays.items())
    shrinkage = repr(tree.shrinkage).removesuffix(".0")
    return (
        f"Tree={number}\nnum_leaves={len(tree.value)}\nnum_cat={sets}\n"
        f"{lines}is_linear=0\nshrinkage={shrinkage}\n\n\n"
    )


def _pandas_categories(schema: Schema) -> list[Sequence[Label]] | None:
    """List the categories. LightGBM takes its codes from these lists, or without them from the frame."""
    if schema.renamed:
        return None
    literal = set(schema.literal)
    lists: list[Sequence[Label]] = []
    for feature, categories in schema.levels:
        if feature in literal:
            largest_code = max(map(int, categories))
            lists.append(list(range(largest_code + 1)))
        else:
            lists.append(categories)
    return lists


def _parameters_text(parameters: NamedValues) -> str:
    if not parameters:
        return ""
    lines = "".join(f"[{name}: {value}]\n" for name, value in parameters)
    return f"parameters:\n{lines}\nend of parameters\n\n"
