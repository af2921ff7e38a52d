import re
import shutil
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse

from bitwright import BitwrightWarning, InputError
from bitwright.boost import Classifier, Model, Ranker, Regressor
from bitwright.boost.formats.text_reader import from_text
from bitwright.boost.jobs.train import TrainingJob, train_table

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


@pytest.mark.parametrize("objective", ["regression", "poisson", "binary", "multiclass"])
def test_lightgbm_refits_the_same_after_a_round_trip(objective):
    x, y = rows(600)
    y = y % 2 if objective == "binary" else y
    settings = {"objective": objective, "learning_rate": 0.3, "lambda_l2": 5, "verbose": -1, "num_threads": 1}
    settings["num_class"] = 4 if objective == "multiclass" else 1
    text = lightgbm.train(settings, lightgbm.Dataset(x, y, categorical_feature=[3]), 3).model_to_string()
    again = Model(from_text(text, "theirs")).model_to_string()
    wanted, found = (lightgbm.Booster(model_str=each).refit(x[::2], y[::2], 0.5) for each in (text, again))
    np.testing.assert_allclose(found.predict(x), wanted.predict(x), 0, 1e-9)


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (Regressor(reg_lambda=30, reg_alpha=2), 4),
        (Regressor(objective="tweedie", tweedie_variance_power=1.2, max_delta_step=0.3), 4),
        (Classifier(learning_rate=0.6), 2),
        (Classifier(learning_rate=0.3), 4),
    ],
)
def test_lightgbms_refit_on_the_training_rows_gives_our_leaves(model, classes):
    x, y = rows(600)
    y = y % classes
    start = np.zeros((len(y), classes if isinstance(model, Classifier) and classes > 2 else 1))
    booster = model.set_params(n_estimators=3).fit(x, y, init_score=start, categorical_feature=[3]).booster_
    refitted = lightgbm.Booster(model_str=booster.model_to_string()).refit(x, y, decay_rate=0)
    np.testing.assert_allclose(refitted.predict(x), booster.predict(x), 0, 1e-5)


@pytest.mark.parametrize("source", ["codes", "lightgbm", "text", "numbers", "fractions", "float64"])
def test_onnx_agrees_on_fractional_categories(source, tmp_path):
    codes = np.arange(600) % 6
    y = np.array([5, 0, 4, 1, 3, 2])[codes]
    x = np.c_[codes, np.zeros(600)]
    levels = {"text": list("abcdef"), "numbers": range(6), "fractions": np.arange(6) / 10}
    if source in levels:
        frame = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, levels[source]), "other": 0.0})
        model = Regressor(n_estimators=3).fit(frame, y).booster_
    elif source == "lightgbm":
        theirs = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1, n_jobs=1)
        model = Model(from_text(theirs.fit(x, y, categorical_feature=[0]).booster_.model_to_string(), "m"))
    else:
        x[:, 1] = 1.7e9 + np.arange(600) if source == "float64" else 0
        model = Regressor(n_estimators=3).fit(x, y + (np.arange(600) > 300), categorical_feature=[0]).booster_
    asked = np.c_[np.arange(-15, 70) / 10, np.zeros(85)].astype("f8" if source == "float64" else "f4")
    with warnings.catch_warnings(action="ignore", category=BitwrightWarning):  # unseen categories, float64
        model.save_onnx(tmp_path / "m.onnx")
        ours = model.predict(asked)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"features": asked})
    np.testing.assert_allclose(exported[:, 0], ours, 0, 1e-5)
    assert len(set(ours)) > 1
    if source == "numbers":
        assert np.array_equal(model.predict(sparse.csr_array(asked)), ours)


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


def test_version_2_models_still_read_dotted_dates_with_the_day_first():
    text = (FIXTURES / "model-v2.txt").read_text().replace('"day first"', '""')
    model = Model(from_text(text, "m"))
    dotted = model.predict(pd.DataFrame({"day": ["01.02.24", "01.04.24"], "zone": 10}))
    plain = model.predict(pd.DataFrame({"day": ["2024-02-01", "2024-04-01"], "zone": 10}))
    assert dotted.tolist() == plain.tolist()


def test_version_3_models_open():
    data = pd.DataFrame({"day": ["24-02-01", "24-11-05", "24-11-05"], "region": ["EU", "NA", None]})
    seconds = [pd.Timestamp(f"20{day}").timestamp() for day in data["day"]]
    theirs = lightgbm.Booster(model_file=FIXTURES / "model-v3.txt")
    model = Model.load(FIXTURES / "model-v3.txt")
    np.testing.assert_allclose(model.predict(data), theirs.predict(np.c_[seconds, [0, 1, np.nan]]), 0, 1e-9)
    assert model.model_to_string() == (FIXTURES / "model-v3.txt").read_text()


@pytest.mark.parametrize("version", [1, 2, 3])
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
        from_text((FIXTURES / "model-v1.txt").read_text().replace('"version": 1', '"version": 4'), "m")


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
