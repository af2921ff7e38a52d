"""LightGBM's text format for models, version 4.

What LightGBM has no place for (class labels, the features' exact names) goes on a line of JSON after the
trees, which LightGBM skips.
"""

import json
import math
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.boost.categories import is_code
from bitwright.boost.lightgbm_parameters import lightgbm_objective
from bitwright.boost.native import Array
from bitwright.boost.settings import objective_name
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Ensemble, NamedValues, Schema, Tree
from bitwright.support.errors import InputError
from bitwright.tables.dates import DOTTED_DAY_FIRST, ORDERS

VERSION = 3
MAX_FILE_BYTES = 1 << 32  # set by hand: a larger file is surely not a model
_ZERO_IS_MISSING, _NAN_IS_MISSING = 4, 8
_SCHEMA, _PANDAS = "bitwright:", "pandas_categorical:"
_PARAMETER = re.compile(r"^\[(\w+): (.*)\]$", re.MULTILINE)


def _line(name: str, values: Array) -> str:
    return f"{name}={' '.join(map(repr, values.tolist()))}\n"


def _tree_text(number: int, tree: Tree) -> str:
    leaves = np.stack([tree.value * tree.weight, tree.weight, tree.count], axis=1)
    weighted, weight, count = tree.totals(leaves)[: len(tree.left)].T
    fields = {
        "split_feature": tree.feature,
        "split_gain": tree.gain,
        "threshold": tree.threshold,
        "decision_type": tree.kind | _NAN_IS_MISSING,
        "left_child": tree.left,
        "right_child": tree.right,
        "leaf_value": tree.value,
        "leaf_weight": tree.weight,
        "leaf_count": tree.count,
        "internal_value": np.divide(weighted, weight, out=np.zeros_like(weight), where=weight > 0),
        "internal_weight": weight,
        "internal_count": count.astype(np.int64),
    }
    if sets := len(tree.set_bounds) - 1:
        fields |= {"cat_boundaries": tree.set_bounds, "cat_threshold": tree.set_words}
    body = "".join(_line(name, values) for name, values in fields.items())
    shrinkage = repr(tree.shrinkage).removesuffix(".0")
    head = f"Tree={number}\nnum_leaves={len(tree.value)}\nnum_cat={sets}\n"
    return f"{head}{body}is_linear=0\nshrinkage={shrinkage}\n\n\n"


def _lightgbm_names(names: tuple[str, ...]) -> list[str]:
    """LightGBM splits names at spaces, and refuses JSON's punctuation in them."""
    safe = [re.sub(r'[\s\x00-\x1f\ud800-\udfff",:\[\]{}=]', "_", name) or "_" for name in names]
    return safe if len(set(safe)) == len(safe) else [f"{name}_{index}" for index, name in enumerate(safe)]


def _pandas_categories(schema: Schema) -> list[Any] | None:
    """To LightGBM a category's code is its place in these lists, or without them its code in the frame."""
    literal = set(schema.literal)
    lists = [list(range(int(max(each)) + 1)) if at in literal else each for at, each in schema.levels]
    return None if schema.renamed else lists


def _parameters_text(parameters: NamedValues) -> str:
    if not parameters:
        return ""
    lines = "".join(f"[{name}: {value}]\n" for name, value in parameters)
    return f"parameters:\n{lines}\nend of parameters\n\n"


def to_text(ensemble: Ensemble, version: int = VERSION) -> str:
    schema, outputs = ensemble.schema, ensemble.outputs
    option = {"binary": " sigmoid:1", "multiclass": f" num_class:{outputs}"}.get(ensemble.objective, "")
    name = lightgbm_objective(ensemble.objective)
    objective = "" if name == "custom" else f"objective={name}{option}\n"
    trees = [_tree_text(number, tree) for number, tree in enumerate(ensemble.trees)]
    head = (
        f"tree\nversion=v4\nnum_class={outputs}\nnum_tree_per_iteration={outputs}\nlabel_index=0\n"
        f"max_feature_idx={len(schema.names) - 1}\n{objective}"
        f"feature_names={' '.join(_lightgbm_names(schema.names))}\n"
        f"feature_infos={' '.join(['none'] * len(schema.names))}\n"
        f"tree_sizes={' '.join(str(len(tree)) for tree in trees)}\n\n"
    )
    ours = json.dumps({"version": version, **asdict(schema)})
    levels = json.dumps(_pandas_categories(schema))
    # A file may end with the parameters, so the schema stands before them, where no cut can go unseen.
    tail = f"{_SCHEMA}{ours}\n\n{_parameters_text(ensemble.parameters)}{_PANDAS}{levels}\n"
    return f"{head}{''.join(trees)}end of trees\n\n{tail}"


def to_version_2_text(ensemble: Ensemble) -> str:
    """What version 2 wrote for this model. That version's checkpoints hold a hash of it."""
    trees = tuple(replace(tree, shrinkage=1.0) for tree in ensemble.trees)
    dates = tuple((at, "" if order == DOTTED_DAY_FIRST else order) for at, order in ensemble.schema.dates)
    schema = replace(ensemble.schema, dates=dates)
    return to_text(replace(ensemble, trees=trees, schema=schema, parameters=()), version=2)


def _require(condition: object, fault: str = "the schema is damaged") -> None:
    if not condition:
        raise ValueError(fault)


def _fields(block: str) -> dict[str, str]:
    return {key.strip(): value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _parse_tree(fields: dict[str, str], width: int) -> Tree:
    def array(name: str, kind: type, size: int, optional: bool = False) -> Array:
        if optional and not fields.get(name, "").strip():
            return np.zeros(size, kind)
        values: Array = np.array([kind(word) for word in fields[name].split()], kind)
        _require(len(values) == size and not np.isnan(values).any(), f"{name} does not hold {size} numbers")
        return values

    _require(fields.get("is_linear", "0").strip() == "0", "linear trees are not supported")
    leaves, sets = int(fields["num_leaves"]), int(fields["num_cat"])
    value, nodes = array("leaf_value", float, leaves), leaves - 1
    _require(leaves > 0 and sets >= 0 and np.isfinite(value).all(), "a tree's leaves are damaged")
    names = ("split_feature", "decision_type", "left_child", "right_child")
    feature, decision, left, right = (array(name, int, nodes, not nodes) for name in names)
    threshold, children = array("threshold", float, nodes, not nodes), np.concatenate([left, right])
    everyone = np.concatenate([np.arange(-leaves, 0), np.arange(1, nodes)]) if nodes else children
    forward = (children < 0) | (children > np.tile(np.arange(nodes), 2))
    _require(np.array_equal(np.sort(children), everyone) and forward.all(), "the children do not form a tree")
    _require(((feature >= 0) & (feature < width)).all(), "a split names a feature that is not there")
    _require(not (decision & ~(3 | _NAN_IS_MISSING)).any(), "zero_as_missing is not supported")
    categorical = decision & CATEGORICAL != 0
    bounds = array("cat_boundaries", int, sets + 1, not sets)
    _require(
        bounds[0] == 0 and (bounds >= 0).all() and (np.diff(bounds) >= 0).all(), "cat_boundaries is damaged"
    )
    words = array("cat_threshold", int, int(bounds[-1]), not sets)
    _require(np.isin(threshold[categorical], np.arange(sets)).all(), "a split names a set that is not there")
    shrinkage = float(fields.get("shrinkage", "1"))
    _require(math.isfinite(shrinkage), "a tree's shrinkage is damaged")
    # Where LightGBM saw no missing value in training, it reads one as 0.
    missing_left = np.where(decision & _NAN_IS_MISSING, decision & MISSING_LEFT != 0, threshold >= 0)
    return Tree(
        feature=feature,
        threshold=threshold,
        kind=np.where(categorical, CATEGORICAL, missing_left * MISSING_LEFT),
        left=left,
        right=right,
        gain=array("split_gain", float, nodes, True),
        value=value,
        weight=array("leaf_weight", float, leaves, True),
        count=array("leaf_count", int, leaves, True),
        set_bounds=bounds,
        set_words=words.astype(np.uint32),
        shrinkage=shrinkage,
    )


def _items(values: Any, *kinds: type) -> tuple[Any, ...]:
    _require(isinstance(values, list) and all(type(each) in kinds for each in values))
    return tuple(values)


def _last_lines(tail: str) -> dict[str, str]:
    """What follows the trees. Python's writers end with the categories, and LightGBM's command without."""
    lines = {key + ":": value for key, _, value in (line.partition(":") for line in tail.split("\n"))}
    ending = lines.get(_PANDAS, "").strip()
    whole = ending == "null" or tail.rstrip().endswith("end of parameters")
    with suppress(ValueError):
        whole = whole or isinstance(json.loads(ending), list)
    _require(whole, "it is cut short")
    return lines


def _parse_schema(tail: str, head: dict[str, str], classes: int, source: str) -> Schema:
    lines = _last_lines(tail)
    names, labels = head["feature_names"].split(" "), (str, int, float, bool)
    _require(len(names) == int(head["max_feature_idx"]) + 1, "feature_names has the wrong length")
    if _SCHEMA not in lines:
        _require(
            not json.loads(lines.get(_PANDAS, "null")),
            "only LightGBM knows which columns were pandas categories",
        )
        return Schema(tuple(names), classes=tuple(range(classes)), named=names[0] != "Column_0")
    saved = json.loads(lines[_SCHEMA])
    if saved["version"] > VERSION:
        raise InputError(f"{source} was written by a newer bitwright (format {saved['version']}). Upgrade.")
    levels = tuple((feature, _items(each, *labels)) for feature, each in saved["levels"])
    schema = Schema(
        _items(saved["names"], str),
        _items(saved["categorical"], int),
        levels,
        _items(saved["classes"], *labels),
        bool(saved["named"]),
        _items(saved["columns"], int),
        int(saved["table_width"]),
    )
    if saved["version"] > 1:
        schema = replace(
            schema,
            literal=_items(saved["literal"], int),
            dates=tuple((feature, order) for feature, order in saved["dates"]),
            float64=_items(saved["float64"], int),
            renamed=bool(saved["renamed"]),
        )
    if saved["version"] == 2:  # it recorded no order for dates like 31.12.24, and read the day first
        schema = replace(schema, dates=tuple((at, order or DOTTED_DAY_FIRST) for at, order in schema.dates))
    known = dict(levels)
    _require(all(known[at] and all(map(is_code, known[at])) for at in schema.literal))
    _require(all(order in ("", DOTTED_DAY_FIRST, *ORDERS) for _, order in schema.dates))
    positions = (*schema.categorical, *schema.float64, *_items([*known, *dict(schema.dates)], int))
    _require(len(schema.names) == len(names) and (len(schema.classes) == classes or "objective" not in head))
    _require(all(0 <= each < len(names) for each in positions))
    _require(all(0 <= each < schema.table_width for each in schema.columns))
    _require(len(schema.columns) in (0, len(names)))
    return schema


def from_text(text: str, source: str) -> Ensemble:
    """Read a model of ours, or one of LightGBM's that uses only what we support."""
    try:
        body, end, tail = text.replace("\r\n", "\n").partition("\nend of trees")
        _require(
            body.lstrip("\ufeff").startswith("tree\n"), "it does not start as LightGBM's text format does"
        )
        _require(end, "it is cut short")
        first, *blocks = body.split("\nTree=")
        head = _fields(first)
        _require(
            head["version"] in ("v3", "v4"),
            f"its version is {head['version'][:10]}, and v4 is the newest known",
        )
        objective, *options = head.get("objective", "custom").split()
        outputs = int(head["num_tree_per_iteration"])
        usual = set(options) <= {"sigmoid:1", f"num_class:{outputs}"} and "average_output" not in head
        try:
            objective = objective if objective == "custom" else objective_name(objective)
        except InputError:
            usual = False
        _require(usual, f"the objective {head.get('objective', objective)[:40]!r} is not supported")
        whole = 0 < outputs <= len(blocks) and len(blocks) % outputs == 0
        fitting = objective == "custom" or (outputs > 1) == (objective == "multiclass")
        _require(whole and fitting, "the trees do not match the outputs")
        _require(len(head.get("tree_sizes", "").split()) in (0, len(blocks)), "some trees are missing")
        classes = {"binary": 2, "multiclass": outputs}.get(objective, 0)
        schema = _parse_schema(tail, head, classes, source)
        trees = tuple(_parse_tree(_fields(block), len(schema.names)) for block in blocks)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(
            f"Cannot load {source} as a model: {fault}. Give a file that training wrote."
        ) from error
    return Ensemble(trees, objective, outputs, schema, tuple(_PARAMETER.findall(tail)))


def read_text(path: Path) -> str:
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > MAX_FILE_BYTES):
            raise InputError(
                f"{path} is not a plain file of at most {MAX_FILE_BYTES >> 30} GiB. Check the path."
            )
        return path.read_bytes().decode(errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
