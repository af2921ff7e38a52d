import re
import shutil
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from bitwright import InputError
from bitwright.boost import Classifier, Model, Ranker, Regressor
from bitwright.boost.jobs import TrainingJob, train_table
from bitwright.boost.text_format import from_text

FIXTURES = Path(__file__).parent / "fixtures"


def rows(count=3000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 4)).astype(np.float32)
    x[:, 3] = rng.integers(0, 12, count) * 7
    s = x[:, 0] * x[:, 1] + np.sin(x[:, 3])
    x[rng.random(x.shape) < 0.1] = np.nan
    return x, np.digitize(s, [-1, 0, 1])


def odd_rows():
    x = rows(700, seed=1)[0]
    x[:5, 3], x[5:7, 0] = [-3, 5, 1000, 1e20, np.inf], [np.inf, -np.inf]
    return x


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (Regressor(), 4),
        (Regressor(objective="poisson"), 4),
        (Regressor(objective="tweedie"), 4),
        (Regressor(min_split_gain=1e9), 4),
        (Regressor(num_leaves=1500, min_child_samples=1), 4),
        (Classifier(), 2),
        (Classifier(), 4),
        (Ranker(), 4),
    ],
)
def test_lightgbm_and_onnxruntime_predict_the_same(model, classes, tmp_path):
    x, y = rows()
    booster = model.set_params(n_estimators=6).fit(x, y % classes, categorical_feature=[3]).booster_
    booster.save_model(tmp_path / "m.txt")
    booster.save_onnx(tmp_path / "m.onnx")
    assert Model.load(tmp_path / "m.txt") == booster
    x, theirs = odd_rows(), lightgbm.Booster(model_file=tmp_path / "m.txt")
    ours = booster.predict(x)
    np.testing.assert_allclose(ours, theirs.predict(x), 0, 1e-9)
    np.testing.assert_allclose(booster.predict(x, True, 2), theirs.predict(x, 0, 2, raw_score=True), 0, 1e-9)
    assert np.array_equal(ours[:9], booster.predict(x[:9]))  # so few rows are walked, not swept
    shap = theirs.predict(x[:100], pred_contrib=True)
    np.testing.assert_allclose(model.predict(x[:100], pred_contrib=True), shap, 0, 1e-9)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"features": x})
    np.testing.assert_allclose(exported.reshape(ours.shape), ours, 1e-5, 1e-5)


@pytest.mark.parametrize("fill", [np.nan, 1.0])
def test_reads_lightgbms_own_models(fill):
    x, y = rows()
    theirs = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1)
    theirs.fit(np.nan_to_num(x, nan=fill), y, categorical_feature=[3])
    ours = Model(from_text(theirs.booster_.model_to_string(), "theirs"))
    np.testing.assert_allclose(ours.predict(odd_rows()), theirs.booster_.predict(odd_rows()), 0, 1e-9)
    shap = theirs.predict(odd_rows(), pred_contrib=True, num_iteration=3)
    np.testing.assert_allclose(ours.predict(odd_rows(), num_iteration=3, pred_contrib=True), shap, 0, 1e-9)


def test_large_category_codes():
    x, y = rows()
    x[:, 3] *= 1000
    model = Regressor(n_estimators=3).fit(x, y, categorical_feature=[3]).booster_
    theirs = lightgbm.Booster(model_str=model.model_to_string())
    assert model.feature_importance()[3] > 0
    np.testing.assert_allclose(model.predict(x), theirs.predict(x), 0, 1e-9)


def test_version_1_models_open():
    model = Model.load(FIXTURES / "model-v1.txt")
    assert (model.feature_names, model.classes) == (("size", "town"), ("no", "yes"))
    x = np.array([[3, 0], [40, 1], [np.nan, 2]])
    np.testing.assert_allclose(
        model.predict(x), lightgbm.Booster(model_file=FIXTURES / "model-v1.txt").predict(x)
    )


def test_version_2_models_open():
    data = pd.DataFrame({"day": ["01/02/2024", "01/04/2024"], "zone": [10, 30]})
    seconds = [pd.Timestamp(day).timestamp() for day in ("2024-02-01", "2024-04-01")]
    wanted = lightgbm.Booster(model_file=FIXTURES / "model-v2.txt").predict(np.c_[seconds, data["zone"]])
    np.testing.assert_allclose(Model.load(FIXTURES / "model-v2.txt").predict(data), wanted, 0, 1e-9)


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_every_version_resume(version, tmp_path):
    model, x = Model.load(FIXTURES / "model-v1.txt"), np.array([[3, 0], [40, 1], [np.nan, 2]])
    shutil.copy(FIXTURES / f"model-v{version}.checkpoint", tmp_path / "m.txt.checkpoint")
    summary = train_table(
        TrainingJob(FIXTURES / "houses.csv", "sold", tmp_path / "m.txt", {"n_estimators": 3})
    )
    assert summary.training.resumed_rounds == 2
    np.testing.assert_allclose(Model.load(tmp_path / "m.txt").predict(x), model.predict(x), 1e-6)


def test_a_newer_model_is_refused():
    with pytest.raises(InputError, match="newer bitwright"):
        from_text((FIXTURES / "model-v1.txt").read_text().replace('"version": 1', '"version": 3'), "m")


def test_a_model_that_is_cut_short_anywhere_is_refused():
    x, y = rows(200)
    theirs = lightgbm.LGBMRegressor(n_estimators=1, verbose=-1, n_jobs=1).fit(x, y).booster_
    for model in (Regressor(n_estimators=2).fit(x, y).booster_, theirs):
        text = model.model_to_string().rstrip()
        for size in range(len(text)):
            if not text[:size].rstrip().endswith("end of parameters"):  # where LightGBM's command ends
                with pytest.raises(InputError, match=r"cut short|does not start"):
                    from_text(text[:size], "m")


def test_damaged_models_raise_only_our_errors():
    x, y = rows()
    text = (
        Classifier(n_estimators=1, num_leaves=6).fit(x, y, categorical_feature=[3]).booster_.model_to_string()
    )
    tokens, rng = re.split(r"([\s=,\[\]:]+)", text), np.random.default_rng(0)
    junk = [
        "",
        "-1",
        "0",
        "1",
        "3",
        "9",
        "-99",
        "1e999",
        "nan",
        "9" * 30,
        "10000000000",
        "null",
        "[]",
        '"x"',
        "\n",
    ]
    refused = 0
    for _ in range(1500):
        damaged = tokens.copy()
        for place in rng.integers(0, len(tokens), rng.integers(1, 3)):
            damaged[place] = rng.choice(junk)
        try:
            model = Model(from_text("".join(damaged), "m"))
            assert len(model.predict(x[:20])) == 20
        except InputError:
            refused += 1
    assert 500 < refused < 1500
