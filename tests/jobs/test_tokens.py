"""Texts: their padding, and their rare words."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bitwright
from bitwright import BitwrightWarning, Plan
from bitwright.recipes.catalog import IN_FLOAT
from bitwright.recipes.costs import Rung
from bitwright.runtime.session import Session
from bitwright.stages import verify

pytestmark = pytest.mark.usefixtures("no_benchmark")
WORDS, COMMON, LENGTH = 5000, 40, 12


def bag_of_words(masked=True):
    """The sum of a text's vectors, through one layer."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        net (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 64] y)
        <int64[1] one = {{1}}, int64[1] two = {{2}}> {{
            [table] rows = Gather(words, input_ids)
            real = Cast<to = 1>(attention_mask)
            column = Unsqueeze(real, two)
            kept = Mul(rows, column)
            total = ReduceSum<keepdims = 0>({"kept" if masked else "rows"}, one)
            [head] y = MatMul(total, mix)
        }}""")
    for name, shape in (("words", (WORDS, 64)), ("mix", (64, 64))):
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return model


def texts(count=512):
    """One in eight is of rare words alone. The last third of each is padding."""
    rng = np.random.default_rng(1)
    rare = rng.integers(COMMON, WORDS, (count, LENGTH))
    ids = np.where(np.arange(count)[:, None] % 8 == 0, rare, rng.integers(1, COMMON, (count, LENGTH)))
    mask = np.broadcast_to(np.arange(LENGTH) < 8, ids.shape).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask}


@pytest.mark.parametrize(("masked", "calibrated_on"), [(True, 8), (False, LENGTH)])
def test_padding_is_cut_only_where_it_changes_nothing(masked, calibrated_on, monkeypatch):
    lengths, stage, call = {}, [""], Session.__call__

    def spy(session, tensors):
        if "input_ids" in tensors:
            lengths.setdefault(stage[-1], set()).add(tensors["input_ids"].shape[1])
        return call(session, tensors)

    monkeypatch.setattr(Session, "__call__", spy)
    options = {"plan": Plan({"head": "8bit-static"}), "progress": lambda name, *_: stage.append(name)}
    bitwright.quantize(bag_of_words(masked), texts(64), metric="error", **options)
    assert lengths["calibrate"] == {calibrated_on}
    assert lengths["run on held-out data"] == {LENGTH}


def test_a_replayed_plan_that_harms_rare_words_gets_a_warning():
    with pytest.warns(BitwrightWarning, match="rarest tokens"):
        found = bitwright.quantize(
            bag_of_words(), texts(), 13, metric="error", plan=Plan({"table": "2.25bit-float"})
        )
    (rung,) = found.report["ladder"]
    assert rung["drop"] < 13 < rung["rare_tokens"]["drop"] / 2
    assert rung["rare_tokens"]["samples"] >= 16


def test_a_bolder_plan_that_harms_rare_words_gives_way(monkeypatch):
    check = verify.verify

    def with_two_rungs(ladder, *rest):
        safe, bold = ({**ladder[0].choices, "table": IN_FLOAT[bits]} for bits in (8, 2.25))
        return check([Rung(safe, 2), Rung(bold, 1)], *rest)

    monkeypatch.setattr(verify, "verify", with_two_rungs)
    found = bitwright.quantize(bag_of_words(), texts(), 13, metric="error", plan=Plan({}))
    safe, bold = found.report["ladder"]
    assert (safe["chosen"], safe["rare_tokens"]) == (True, None)
    assert bold["drop"] < 13
    assert not bold["passed"]
