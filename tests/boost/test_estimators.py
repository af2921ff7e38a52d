import inspect
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from bitwright import BitwrightWarning, InputError
from bitwright.boost import Classifier, Model, Ranker, Regressor

ESTIMATORS = [
    kind(n_estimators=15, min_child_samples=2, n_jobs=1) for kind in (Regressor, Classifier, Ranker)
]
CANNOT_HOLD = dict.fromkeys(
    (f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")),
    "A repeated row is rounded several times and counts several times towards bins and "
    "min_child_samples, and a weighted row once.",
)


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=lambda _: CANNOT_HOLD)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_defaults_are_lightgbms():
    ours, theirs = Classifier().get_params(), inspect.signature(lightgbm.LGBMClassifier).parameters
    absent = set(theirs) - set(ours)
    assert absent == {"boosting_type", "kwargs"}
    assert {name: ours[name] for name in theirs if name not in absent} == {
        name: each.default for name, each in theirs.items() if name not in absent
    }


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_parameter_is_documented(estimator):
    for name in estimator.get_params():
        assert f"\n    {name}: " in inspect.getdoc(estimator)
    for method in (estimator.fit, estimator.predict):
        for name in inspect.signature(method).parameters:
            assert f"\n    {name}: " in inspect.getdoc(method)


def frame(rows=600):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "size in m²": pd.array(
                np.where(rng.random(rows) < 0.1, None, rng.integers(0, 50, rows)), "Int64"
            ),
            "town": pd.Categorical(rng.choice(["Ås", "b", "c", None], rows), ["c", "unused", "Ås", "b"]),
            "flag": rng.random(rows) < 0.5,
            "kind": rng.choice(["x", "y z"], rows),
        }
    )
    return data, np.where((data["town"] == "Ås") ^ (data["kind"] == "x"), "yes", "no")


def test_frames_with_categories_text_and_missing_values(tmp_path):
    data, y = frame()
    before = data.copy()
    model = Classifier(n_estimators=30).fit(data, y)
    pd.testing.assert_frame_equal(data, before)
    assert model.score(data, y) == 1
    chances = model.predict_proba(data)[:, 1]
    assert np.array_equal(pickle.loads(pickle.dumps(model)).predict_proba(data)[:, 1], chances)
    model.booster_.save_model(tmp_path / "m.txt")
    reordered = data.assign(town=data["town"].astype(object)).iloc[:, ::-1]
    assert np.array_equal(Model.load(tmp_path / "m.txt").predict(reordered), chances)
    theirs = lightgbm.Booster(model_file=tmp_path / "m.txt").predict(data.astype({"kind": "category"}))
    np.testing.assert_allclose(theirs, chances, 0, 1e-9)
    with pytest.warns(BitwrightWarning, match="600 row"):
        unseen = model.predict_proba(data.assign(town="new"))
    assert np.array_equal(unseen, model.predict_proba(data.assign(town=None)))


def test_importance_matches_lightgbms():
    data, y = frame()
    model = Classifier(n_estimators=5, importance_type="gain").fit(data, y)
    theirs = lightgbm.Booster(model_str=model.booster_.model_to_string())
    np.testing.assert_allclose(model.feature_importances_, theirs.feature_importance("gain"), 1e-5)
    assert np.array_equal(model.booster_.feature_importance(), theirs.feature_importance())


X, Y = np.arange(60.0).reshape(30, 2), np.arange(30) % 3


def test_an_empty_tuple_is_no_validation_set():
    assert Regressor(n_estimators=1).fit(X, Y, eval_set=()).evals_result_ == {}


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Regressor(num_leaves=1), {}, "num_leaves is 1"),
        (Regressor(subsample=0), {}, "subsample is 0"),
        (Regressor(max_bin=65536), {}, "max_bin"),
        (Regressor(n_jobs="all"), {}, "n_jobs"),
        (Regressor(objective="binary"), {}, "takes the objectives"),
        (Regressor(objective="gamma"), {}, "no objective 'gamma'"),
        (Regressor(objective="quantile", alpha=1), {}, "alpha is 1"),
        (Regressor(objective=lambda y, s: (s[1:], s)), {}, r"it has \(29,\)"),
        (Regressor(objective=lambda y, s: (s + np.nan, s)), {}, "NaN or infinity"),
        (Regressor(objective=lambda s: s), {}, "must take"),
        (Regressor(), {"eval_set": [(X, Y)], "eval_metric": lambda y, s: 0.5}, "A metric returned 0.5"),
        (Regressor(monotone_constraints=[1]), {}, "1 values, for 2 features"),
        (Regressor(monotone_constraints=[2, 0]), {}, "Give -1, 0 or 1"),
        (Regressor(monotone_constraints={"z": 1}), {}, "'z', which is not a feature"),
        (Regressor(monotone_constraints=[1, 0]), {"categorical_feature": [0]}, "have no order"),
        (Regressor(verbose="yes"), {}, "verbose"),
        (Classifier(), {"init_score": np.zeros(30)}, r"shape \(30, 3\)"),
        (Regressor(), {"init_model": 3}, "init_model is 3"),
        (Regressor(metric="auc"), {}, "does not suit"),
        (Regressor(early_stopping_rounds=3), {}, "needs validation rows"),
        (Regressor(objective="poisson"), {"y": Y - 1}, r"y\[0\]: the label is -1"),
        (Regressor(objective="poisson"), {"y": Y * 0}, "Every label is 0"),
        (Regressor(), {"sample_weight": -np.ones(30)}, "none negative"),
        (Regressor(), {"categorical_feature": ["nope"]}, "'nope'"),
        (Regressor(), {"X": X / 4, "categorical_feature": [1]}, "holds 0.25"),
        (
            Regressor(),
            {"X": pd.DataFrame({"day": pd.interval_range(0, 30)})},
            "'day' is not numbers",
        ),
        (Classifier(objective="binary"), {}, "3 classes"),
        (Classifier(), {"eval_set": [(X, Y + 1)]}, "the class"),
        (Ranker(), {"group": [10, 10]}, "add up to 30"),
        (Ranker(), {"y": Y / 2}, "whole number"),
    ],
)
def test_bad_input_names_its_cause(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.fit(**{"X": X, "y": Y, **arguments})
