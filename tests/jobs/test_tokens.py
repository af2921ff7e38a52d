"""Texts: their padding, and the words that they lack."""

import numpy as np
import onnx
import pytest
from graphs import error
from onnx import numpy_helper

import bitwright
from bitwright import BudgetError, Plan
from bitwright.backends.onnx_runtime.session import OrtSession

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
    lengths, stage, call = {}, [""], OrtSession.__call__

    def spy(session, tensors):
        if "input_ids" in tensors:
            lengths.setdefault(stage[-1], set()).add(tensors["input_ids"].shape[1])
        return call(session, tensors)

    monkeypatch.setattr(OrtSession, "__call__", spy)
    options = {"plan": Plan({"head": "8bit-static"}), "progress": lambda name, *_: stage.append(name)}
    bitwright.quantize(bag_of_words(masked), texts(64), metric="error", stress=False, **options)
    assert lengths["calibrate"] == {calibrated_on}
    assert lengths["run on held-out data"] == {LENGTH}


def common_texts(count=256):
    rng = np.random.default_rng(1)
    ids = rng.integers(1, COMMON, (count, LENGTH))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def other_language(count=500):
    ids = np.random.default_rng(2).integers(COMMON, WORDS, (count, LENGTH))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def test_the_budget_holds_on_words_that_the_samples_never_have():
    model, options = bag_of_words(), {"metric": "error", "prefer": "size", "config": "aggressive"}
    covering = bitwright.quantize(model, common_texts(), 12, **options)
    assert 100 * error(model, covering.model, other_language()) < 1.5 * 12
    own, *stress = covering.report["coverage"]["inputs"]
    assert own["vocabulary"] == (COMMON - 1) / WORDS
    assert [each["name"] for each in stress] == ["long inputs", "unread tokens"]
    narrow = bitwright.quantize(model, common_texts(), 12, stress=False, **options)
    assert 100 * error(model, narrow.model, other_language()) > 1.5 * 12
    assert narrow.model.ByteSize() < 0.8 * covering.model.ByteSize()
    assert "use it only on inputs like these" in str(narrow)
    assert bitwright.quantize(model, common_texts(), plan=narrow.plan).model == narrow.model


def test_a_replayed_plan_that_harms_unread_words_is_refused():
    options = {"metric": "error", "plan": Plan({"table": "2.25bit-float"}), "max_length": LENGTH}
    with pytest.raises(BudgetError, match=r"on unread tokens, which is over 1\.5 times.*--no-stress"):
        bitwright.quantize(bag_of_words(), common_texts(), 6, **options)
    assert bitwright.quantize(bag_of_words(), common_texts(), 6, stress=False, **options).report["passed"]
