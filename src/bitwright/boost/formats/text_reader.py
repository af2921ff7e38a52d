"""Reads models in LightGBM's text format: ours, and those of LightGBM that use only what we support.

The kernels do not check their indices, so everything that they rely on is checked here.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bitwright.boost.arrays import Array
from bitwright.boost.formats.text_writer import NAN_IS_MISSING, PANDAS_KEY, SCHEMA_KEY, VERSION
from bitwright.boost.schema import Schema, is_code
from bitwright.boost.settings import objective_name
from bitwright.boost.trees import CATEGORICAL, MISSING_LEFT, Ensemble, Tree, node_kinds
from bitwright.support.errors import InputError
from bitwright.tables.dates import DOTTED_DAY_FIRST, ORDERS

# The largest file that is read. Set by hand: a larger one is surely not a model.
MAX_FILE_BYTES = 1 << 32

_Fields = dict[str, str]
_PARAMETER = re.compile(r"^\[(\w+): (.*)\]$", re.MULTILINE)
_LABEL_TYPES = (str, int, float, bool)


def read_text(path: Path) -> str:
    """Read the file of a model or a checkpoint.

    Raises:
        InputError: If it cannot be read, is not a plain file, or is too large.
    """
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > MAX_FILE_BYTES):
            raise InputError(
                f"{path} is not a plain file of at most {MAX_FILE_BYTES >> 30} GiB. Check the path."
            )
        return path.read_bytes().decode(errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def from_text(text: str, source: str) -> Ensemble:
    """Parse a model.

    Args:
        text: The model in LightGBM's text format.
        source: What to call it in an error.

    Raises:
        InputError: If the text is damaged, is cut short, is too new, or uses what we do not support.
    """
    try:
        return _parse_model(text, source)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(
            f"Cannot load {source} as a model: {fault}. Give a file that training wrote."
        ) from error


def _require(condition: object, fault: str = "the schema is damaged") -> None:
    if not condition:
        raise ValueError(fault)


def _parse_fields(block: str) -> _Fields:
    fields = {}
    for line in block.split("\n"):
        key, _, value = line.partition("=")
        fields[key.strip()] = value
    return fields


def _parse_model(text: str, source: str) -> Ensemble:
    body, end_of_trees, tail = text.replace("\r\n", "\n").partition("\nend of trees")
    _require(body.lstrip("\ufeff").startswith("tree\n"), "it does not start as LightGBM's text format does")
    _require(end_of_trees, "it is cut short")
    header_block, *tree_blocks = body.split("\nTree=")
    header = _parse_fields(header_block)
    version = header["version"]
    _require(version in ("v3", "v4"), f"its version is {version[:10]}, and v4 is the newest known")

    objective, outputs = _parse_objective(header)
    has_whole_rounds = 0 < outputs <= len(tree_blocks) and len(tree_blocks) % outputs == 0
    outputs_suit_objective = objective == "custom" or (outputs > 1) == (objective == "multiclass")
    _require(has_whole_rounds and outputs_suit_objective, "the trees do not match the outputs")
    _require(len(header.get("tree_sizes", "").split()) in (0, len(tree_blocks)), "some trees are missing")

    classes = {"binary": 2, "multiclass": outputs}.get(objective, 0)
    schema = _parse_schema(tail, header, classes, source)
    trees = tuple(_parse_tree(_parse_fields(block), len(schema.names)) for block in tree_blocks)
    return Ensemble(trees, objective, outputs, schema, tuple(_PARAMETER.findall(tail)))


def _parse_objective(header: _Fields) -> tuple[str, int]:
    """Return the objective's name, and the number of outputs."""
    line = header.get("objective", "custom")
    objective, *options = line.split()
    outputs = int(header["num_tree_per_iteration"])
    is_supported = set(options) <= {"sigmoid:1", f"num_class:{outputs}"} and "average_output" not in header
    if objective != "custom":
        try:
            objective = objective_name(objective)
        except InputError:
            is_supported = False
    _require(is_supported, f"the objective {line[:40]!r} is not supported")
    return objective, outputs


def _parse_array(fields: _Fields, name: str, kind: type, size: int, optional: bool = False) -> Array:
    """Return (size) numbers of the type `kind`. An optional line that is absent or empty gives zeros."""
    if optional and not fields.get(name, "").strip():
        return np.zeros(size, kind)
    values: Array = np.array([kind(word) for word in fields[name].split()], kind)
    _require(len(values) == size and not np.isnan(values).any(), f"{name} does not hold {size} numbers")
    return values


def _check_children(left: Array, right: Array) -> None:
    """Every leaf, and every node but the root, must be a child once. A node must follow its parent."""
    nodes = len(left)
    if nodes == 0:
        return
    children = np.concatenate([left, right])
    parents = np.tile(np.arange(nodes), 2)
    expected = np.concatenate([np.arange(-nodes - 1, 0), np.arange(1, nodes)])
    follows_parent = (children < 0) | (children > parents)
    _require(
        np.array_equal(np.sort(children), expected) and follows_parent.all(),
        "the children do not form a tree",
    )


def _parse_sets(fields: _Fields, sets: int) -> tuple[Array, Array]:
    """Return `Tree.set_bounds` and `Tree.set_words`."""
    bounds = _parse_array(fields, "cat_boundaries", int, sets + 1, optional=sets == 0)
    are_in_order = bounds[0] == 0 and (bounds >= 0).all() and (np.diff(bounds) >= 0).all()
    _require(are_in_order, "cat_boundaries is damaged")
    words = _parse_array(fields, "cat_threshold", int, int(bounds[-1]), optional=sets == 0)
    return bounds, words.astype(np.uint32)


def _parse_tree(fields: _Fields, width: int) -> Tree:
    _require(fields.get("is_linear", "0").strip() == "0", "linear trees are not supported")
    leaves = int(fields["num_leaves"])
    sets = int(fields["num_cat"])
    value = _parse_array(fields, "leaf_value", float, leaves)
    _require(leaves > 0 and sets >= 0 and np.isfinite(value).all(), "a tree's leaves are damaged")

    nodes = leaves - 1
    feature = _parse_array(fields, "split_feature", int, nodes, optional=nodes == 0)
    decision = _parse_array(fields, "decision_type", int, nodes, optional=nodes == 0)
    left = _parse_array(fields, "left_child", int, nodes, optional=nodes == 0)
    right = _parse_array(fields, "right_child", int, nodes, optional=nodes == 0)
    threshold = _parse_array(fields, "threshold", float, nodes, optional=nodes == 0)
    _check_children(left, right)
    _require(((feature >= 0) & (feature < width)).all(), "a split names a feature that is not there")
    other_flags = decision & ~(CATEGORICAL | MISSING_LEFT | NAN_IS_MISSING)
    _require(not other_flags.any(), "zero_as_missing is not supported")

    categorical = (decision & CATEGORICAL) != 0
    set_bounds, set_words = _parse_sets(fields, sets)
    _require(np.isin(threshold[categorical], np.arange(sets)).all(), "a split names a set that is not there")
    shrinkage = float(fields.get("shrinkage", "1"))
    _require(math.isfinite(shrinkage), "a tree's shrinkage is damaged")
    # Where LightGBM saw no missing value in training, it reads one as 0.
    missing_left = np.where(decision & NAN_IS_MISSING, (decision & MISSING_LEFT) != 0, threshold >= 0)
    return Tree(
        feature=feature,
        threshold=threshold,
        kind=node_kinds(categorical, missing_left),
        left=left,
        right=right,
        gain=_parse_array(fields, "split_gain", float, nodes, optional=True),
        value=value,
        weight=_parse_array(fields, "leaf_weight", float, leaves, optional=True),
        count=_parse_array(fields, "leaf_count", int, leaves, optional=True),
        set_bounds=set_bounds,
        set_words=set_words,
        shrinkage=shrinkage,
    )


def _is_json_list(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except ValueError:
        return False


def _parse_tail(tail: str) -> _Fields:
    """Parse what follows the trees. It ends with the categories, unless LightGBM's command wrote it."""
    lines = {}
    for line in tail.split("\n"):
        key, _, value = line.partition(":")
        lines[key] = value
    categories = lines.get(PANDAS_KEY, "").strip()
    is_whole = (
        categories == "null" or tail.rstrip().endswith("end of parameters") or _is_json_list(categories)
    )
    _require(is_whole, "it is cut short")
    return lines


def _parse_schema(tail: str, header: _Fields, classes: int, source: str) -> Schema:
    lines = _parse_tail(tail)
    names = header["feature_names"].split(" ")
    _require(len(names) == int(header["max_feature_idx"]) + 1, "feature_names has the wrong length")
    if SCHEMA_KEY not in lines:  # LightGBM wrote the file
        categories = json.loads(lines.get(PANDAS_KEY, "null"))
        _require(not categories, "only LightGBM knows which columns were pandas categories")
        return Schema(tuple(names), classes=tuple(range(classes)), named=names[0] != "Column_0")

    saved = json.loads(lines[SCHEMA_KEY])
    if saved["version"] > VERSION:
        raise InputError(f"{source} was written by a newer bitwright (format {saved['version']}). Upgrade.")
    schema = _schema_from_json(saved)
    _check_schema(schema, len(names))
    _require(len(schema.classes) == classes or "objective" not in header)
    return schema


def _tuple_of(values: object, *kinds: type) -> tuple[Any, ...]:
    """Return a JSON list as a tuple, if each item is of one of these types."""
    if not isinstance(values, list):
        raise ValueError("the schema is damaged")
    _require(all(type(value) in kinds for value in values))
    return tuple(values)


def _schema_from_json(saved: dict[str, Any]) -> Schema:
    levels = tuple((feature, _tuple_of(categories, *_LABEL_TYPES)) for feature, categories in saved["levels"])
    schema = Schema(
        names=_tuple_of(saved["names"], str),
        categorical=_tuple_of(saved["categorical"], int),
        levels=levels,
        classes=_tuple_of(saved["classes"], *_LABEL_TYPES),
        named=bool(saved["named"]),
        columns=_tuple_of(saved["columns"], int),
        table_width=int(saved["table_width"]),
    )
    if saved["version"] > 1:
        schema = replace(
            schema,
            literal=_tuple_of(saved["literal"], int),
            dates=tuple((feature, order) for feature, order in saved["dates"]),
            float64=_tuple_of(saved["float64"], int),
            renamed=bool(saved["renamed"]),
        )
    if saved["version"] == 2:  # it recorded no order for dates like 31.12.24, and read the day first
        dates = tuple((feature, order or DOTTED_DAY_FIRST) for feature, order in schema.dates)
        schema = replace(schema, dates=dates)
    return schema


def _check_schema(schema: Schema, width: int) -> None:
    levels = dict(schema.levels)
    for feature in schema.literal:
        _require(levels[feature] and all(map(is_code, levels[feature])))
    _require(all(order in ("", DOTTED_DAY_FIRST, *ORDERS) for _, order in schema.dates))
    described = _tuple_of([*levels, *dict(schema.dates)], int)
    _require(len(schema.names) == width)
    _require(all(0 <= feature < width for feature in (*schema.categorical, *schema.float64, *described)))
    _require(all(0 <= column < schema.table_width for column in schema.columns))
    _require(len(schema.columns) in (0, width))
