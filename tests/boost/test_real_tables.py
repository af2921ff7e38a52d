"""Far values, long tails and many categories, beside LightGBM's float training."""

import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import metrics

from bitwright import BitwrightWarning, InputError, boost
from bitwright.boost import Classifier, Model, Regressor

QUICK = {"n_estimators": 25, "learning_rate": 0.25, "num_leaves": 12, "n_jobs": 1}
QUANTITIES = ["regression", "l1", "huber", "quantile", "poisson", "tweedie"]


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 4))
    return x, 2 * x[:, 0] + np.sin(2 * x[:, 1]) + np.abs(x[:, 2]) + rng.normal(0, 0.3, rows)


FRESH, TRUTH = table(2000, seed=1)


def both(x, y, kind="Regressor", settings=(), **extra):
    settings = QUICK | dict(settings)
    models = getattr(boost, kind)(**settings), getattr(lightgbm, f"LGBM{kind}")(**settings, verbose=-1)
    return [each.fit(x, y, **extra) for each in models]


def error(objective, truth, guess):
    if objective == "quantile":
        return metrics.mean_pinball_loss(truth, guess, alpha=0.9)
    return np.median(np.abs(guess - truth))


def run_onnx(model, path, features):
    model.booster_.save_onnx(path)
    return onnxruntime.InferenceSession(path).run(None, {"features": features})[0][:, 0]


@pytest.mark.parametrize("objective", QUANTITIES)
def test_a_target_far_from_zero_is_learnt_and_the_metric_is_the_saved_models(objective, tmp_path):
    (x, y), far = table(3000), 1.7e9
    settings = QUICK | {"objective": objective}
    model = Regressor(**settings).fit(x, y + far, eval_set=[(FRESH, TRUTH + far)], eval_metric="l1")
    model.booster_.save_model(tmp_path / "m.txt")
    guess = lightgbm.Booster(model_file=tmp_path / "m.txt").predict(FRESH, num_threads=1) - far
    near = lightgbm.LGBMRegressor(**settings, verbose=-1).fit(x, y + 1000).predict(FRESH) - 1000
    assert error(objective, TRUTH, guess) < 1.2 * error(objective, TRUTH, near)
    assert model.evals_result_["valid_0"]["l1"][-1] == pytest.approx(np.abs(guess - TRUTH).mean(), 1e-5)
    with pytest.warns(BitwrightWarning, match="returns float64"):
        exported = run_onnx(model, tmp_path / "m.onnx", FRESH.astype(np.float32))
    np.testing.assert_allclose(exported - far, guess, atol=1e-3)


@pytest.mark.parametrize("objective", [*QUANTITIES, "binary", "multiclass", "lambdarank"])
def test_a_few_heavy_rows_do_not_drown_the_rest(objective):
    x, y = table(36_000)
    extra = {"sample_weight": np.where(np.arange(len(y)) % 12_000 == 7, 1e6, 1)}
    if objective in QUANTITIES:
        models = both(x, y + 10, settings={"objective": objective}, **extra)
        ours, theirs = (error(objective, TRUTH + 10, each.predict(FRESH)) for each in models)
    elif objective == "lambdarank":
        models = both(x, np.digitize(y, [0, 2, 4]), "Ranker", group=[10] * 3600, **extra)
        ours, theirs = (1 - np.corrcoef(each.predict(FRESH), TRUTH)[0, 1] for each in models)
    else:
        cuts = [1] if objective == "binary" else [0, 2]
        models = both(x, np.digitize(y, cuts), "Classifier", **extra)
        ours, theirs = (1 - each.score(FRESH, np.digitize(TRUTH, cuts)) for each in models)
    assert ours < 1.2 * theirs


@pytest.mark.parametrize("objective", ["regression", "poisson", "tweedie"])
@pytest.mark.parametrize("tail", ["lognormal", "outlier"])
def test_a_long_tail_does_not_drown_the_rest(tail, objective):
    x, y = table(36_000 if tail == "lognormal" else 4000)
    y, truth = (np.exp(y), np.exp(TRUTH)) if tail == "lognormal" else (np.r_[1e5, y[1:] + 10], TRUTH + 10)
    models = both(x, y, settings={"objective": objective})
    ours, theirs = (error(objective, truth, each.predict(FRESH)) for each in models)
    assert ours < 1.2 * theirs


def test_outliers_are_carried_exactly_into_the_gain():
    x = np.arange(4000.0)[:, None] % 4
    y = np.r_[1e7, np.random.default_rng(0).standard_normal(3999)]
    model, left = Regressor(n_estimators=1, num_leaves=2).fit(x, y), x[:, 0] == 0
    gain = sum((y[side] - y.mean()).sum() ** 2 / side.sum() for side in (left, ~left))
    assert model.booster_.feature_importance("gain")[0] == pytest.approx(gain, 1e-2)


def test_a_thousand_categories_are_told_apart():
    (x, y), rng = table(42_000), np.random.default_rng(2)
    x[:, 3] = rng.integers(0, 1000, len(x))
    y += rng.normal(0, 3, 1000)[x[:, 3].astype(int)]
    models = both(x[:40_000], y[:40_000], categorical_feature=[3])
    ours, theirs = (error("l1", y[40_000:], each.predict(x[40_000:])) for each in models)
    assert ours < 1.2 * theirs


def test_onnx_agrees_where_features_differ_only_by_round_off(tmp_path):
    hours = np.arange(24 * 30)
    x = np.stack([wave(2 * np.pi * (hours % 24) / 24) for wave in (np.sin, np.cos)], axis=1)
    model = Regressor(**QUICK).fit(x, np.random.default_rng(0).normal(size=24)[hours % 24])
    exported = run_onnx(model, tmp_path / "m.onnx", x.astype(np.float32))
    np.testing.assert_allclose(exported, model.predict(x), atol=1e-5)


def test_onnx_takes_float64_where_a_feature_needs_it(tmp_path):
    x = 1.7e9 + np.arange(600.0)[:, None]
    model = Regressor(**QUICK).fit(x, y := x[:, 0] // 50 % 2)
    assert model.score(x, y) > 0.9
    with pytest.warns(BitwrightWarning, match="takes float64"):
        np.testing.assert_allclose(run_onnx(model, tmp_path / "m.onnx", x), model.predict(x), atol=1e-6)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("levels", [[30, 10, 20], [2.5, -1.0, 7.0], [10**9, 5, 3], ["low", "mid", "high"]])
def test_categories_mean_the_same_to_every_reader(levels, ordered, tmp_path):
    codes = np.arange(300) % 3
    data = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, levels, ordered)})
    model = Regressor(**QUICK).fit(data, codes**2)
    np.testing.assert_allclose(ours := model.predict(data), codes**2, atol=0.01)
    model.booster_.save_model(tmp_path / "m.txt")
    theirs = lightgbm.Booster(model_file=tmp_path / "m.txt")
    np.testing.assert_allclose(theirs.predict(data), ours, atol=1e-9)
    array = codes[:, None] if isinstance(levels[0], str) else data.to_numpy(np.float64)
    assert np.array_equal(Model.load(tmp_path / "m.txt").predict(array), ours)
    np.testing.assert_allclose(run_onnx(model, tmp_path / "m.onnx", array.astype("f4")), ours, atol=1e-5)
    if levels[0] == 30:
        np.testing.assert_allclose(theirs.predict(array), ours, atol=1e-9)


def test_letter_case_and_unseen_categories_are_counted():
    data, y = pd.DataFrame({"town": ["Oslo"] * 50 + ["oslo"] * 3 + ["Rome"] * 47}), ["a"] * 53 + ["b"] * 47
    with pytest.warns(BitwrightWarning, match="'town' has 3 row.* letter case"):
        model = Classifier(**QUICK).fit(data, y)
    with pytest.warns(BitwrightWarning, match="3 row.* did not see, such as 'Bern'.* 1 of them differ"):
        model.predict(pd.DataFrame({"town": ["Bern", "Bern", "ROME", "Rome", None]}))
    with pytest.warns(BitwrightWarning, match="y has 2 row.* letter case"):
        Classifier(**QUICK).fit(np.zeros((100, 1)), ["A", "A", *y[2:]])


def test_a_frames_dates_are_quantities_however_they_are_held():
    days = pd.Series(pd.date_range("2024-01-01", periods=300))
    model = Regressor(**QUICK).fit(days.to_frame("day")[::2], np.arange(0, 300, 2))
    assert model.score(days.to_frame("day"), np.arange(300)) > 0.98
    for other in (days.dt.strftime("%d/%m/%Y"), days.dt.tz_localize("UTC"), days.dt.date):
        assert np.array_equal(model.predict(other.to_frame("day")), model.predict(days.to_frame("day")))
    with pytest.raises(InputError, match="'day': 'soon' is not a date"):
        model.predict(pd.DataFrame({"day": ["soon"]}))
