"""What the jobs return has exactly the declared keys, with values of the declared types."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Union, get_args, get_origin, get_type_hints, is_typeddict

import pytest
from graphs import language_model, mlp

import bitwright
from bitwright.report import types
from bitwright.report.summary import summarize

pytestmark = pytest.mark.usefixtures("no_benchmark")


def check(value, declared, seen, path=""):
    """Adds each TypedDict that it meets to `seen`."""
    origin, arguments = get_origin(declared), get_args(declared)
    if origin in (Union, UnionType):
        others = [kind for kind in arguments if kind is not type(None)]
        if value is None:
            assert others != list(arguments), path
        elif len(others) == 1:
            check(value, others[0], seen, path)
        else:
            assert type(value) in others, path
    elif is_typeddict(declared):
        seen.add(declared)
        hints = get_type_hints(declared)
        assert type(value) is dict, path
        assert set(value) == set(hints), path
        for key, item in value.items():
            check(item, hints[key], seen, f"{path}.{key}")
    elif origin is dict:
        assert type(value) is dict, path
        for key, item in value.items():
            check(item, arguments[1], seen, f"{path}.{key}")
    elif origin is list:
        assert type(value) is list, path
        for item in value:
            check(item, arguments[0], seen, f"{path}[]")
    elif declared is float:
        assert type(value) in (float, int), path
    else:
        assert declared is object or type(value) is declared, path


def test_real_reports_have_exactly_the_declared_keys(tmp_path):
    text_net, net = language_model(), mlp()
    model, data = net.model(), net.data()
    options = {"metric": "error", "effort": "quick"}
    result = bitwright.quantize(model, data, 8, **options)
    eight_bits = bitwright.Plan(dict.fromkeys(result.plan.layers, "8bit-static"))
    first = bitwright.quantize(model, data, 50, plan=eight_bits, **options).report["accuracy"]
    between = (first["drop"] + 3 * first["upper_bound"]) / 4
    unconfirmed = bitwright.quantize(model, data, between, plan=eight_bits, **options)
    with pytest.raises(bitwright.BudgetError) as refused:
        bitwright.quantize(model, data, 1e-6, plan=eight_bits, **options)
    few_words = {name: ids % 40 for name, ids in text_net.data().items()}
    stressed = bitwright.quantize(text_net.model(), few_words, 5, effort="quick")

    seen = set()
    for content, declared in (
        (result.report, types.Report),
        (unconfirmed.report, types.Report),
        (stressed.report, types.Report),
        (refused.value.report, types.Refusal),
        (bitwright.analyze(model, data, **options), types.Analysis),
        (bitwright.compare(model, result, data, 8, metric="error"), types.Comparison),
        (bitwright.inspect(result.model), types.Inspection),
        (bitwright.calibrate(model, data, tmp_path / "saved"), types.CalibrationSummary),
    ):
        assert json.loads(json.dumps(content, allow_nan=False)) == content
        check(content, declared, seen)

    # A type that no report held is only a base of others, or is a chat model's: test_chat.py has those.
    # tests/targets/test_device_check.py has a device's.
    classes = [node for node in ast.parse(inspect.getsource(types)).body if isinstance(node, ast.ClassDef)]
    bases = {base.id for node in classes for base in node.bases}
    unseen = {node.name for node in classes} - bases - {declared.__name__ for declared in seen}
    assert unseen == {"DeviceCheck", "Replies", "TokenRates"}


def test_every_key_has_its_meaning():
    for node in ast.parse(inspect.getsource(types)).body:
        if isinstance(node, ast.ClassDef):
            for statement, following in pairwise([*node.body, None]):
                if isinstance(statement, ast.AnnAssign):
                    assert isinstance(following, ast.Expr), f"{node.name}.{statement.target.id}"


def test_a_report_of_the_first_release_is_still_summed_up():
    report = json.loads((Path(__file__).parent / "fixtures" / "report_v1.json").read_text())
    text = summarize(report)
    assert "17.4 kB -> 8.90 kB, 1.95x smaller" in text
    assert "None" not in text
