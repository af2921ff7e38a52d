"""The learner against LightGBM's float training, and against plain NumPy."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pytest
from sklearn import metrics

from bitwright import GradientStats, InputError, boost
from bitwright.boost import Classifier, Ranker, Regressor
from bitwright.boost.objectives import losses
from bitwright.boost.settings import Settings


def table(rows, width=6, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, width))
    # With no main effects, finding the interaction would be luck, in float training too.
    return x, (x[:, 0] + 0.5) * (x[:, 1] + 0.5) + np.sin(2 * x[:, 2]) + x[:, -1], rng


def leaves_of(model, x):
    """Each row's leaf in each tree, as LightGBM finds it."""
    return lightgbm.Booster(model_str=model.booster_.model_to_string()).predict(
        x, pred_leaf=True, num_threads=1
    )


def trees_of(model):
    return model.booster_._ensemble.trees


def hard_case(name, rows):
    x, s, rng = table(2 * rows)
    y, kind, settings, extra = s + rng.normal(size=len(s)), "Regressor", {}, {}
    loss = metrics.mean_squared_error
    if name == "tweedie":
        y, settings = rng.gamma(rng.poisson(np.exp(s / 2 - 2)), 3), {"objective": "tweedie"}

        def loss(y, guess):
            return metrics.mean_tweedie_deviance(y, guess, power=1.5)
    elif name == "poisson":
        y, settings, loss = (
            rng.poisson(np.exp(s / 2)),
            {"objective": "poisson"},
            metrics.mean_poisson_deviance,
        )
    elif name in ("binary", "rare", "multiclass"):
        cuts = {"binary": [0], "rare": [4], "multiclass": [-1, 0, 2]}[name]
        y, kind, loss = np.digitize(y, cuts), "Classifier", metrics.log_loss
    elif name == "categories":
        x[:, 3], x[:, 4] = rng.zipf(1.3, len(s)) % 300, rng.integers(0, 3, len(s))
        y += rng.normal(size=300)[x[:, 3].astype(int)] + (x[:, 4] == 1)
        extra = {"categorical_feature": [3, 4]}
    elif name == "missing":
        x[(y > 1) & (rng.random(len(y)) < 0.5), 3] = x[rng.random(len(y)) < 0.3, 2] = np.nan
    elif name == "sampling":
        settings = {"subsample": 0.4, "subsample_freq": 2, "colsample_bytree": 0.7}
    elif name == "weights":
        extra = {"sample_weight": rng.lognormal(0, 1.5, rows) * (rng.random(rows) > 0.2)}
    elif name == "outliers":
        x[:, 3], y[::9000], settings = rng.integers(0, 600, len(s)), 1e6, {"max_bin": 400}
    elif name == "quantile":
        settings, extra = {"objective": name}, {"sample_weight": rng.lognormal(0, 3, rows)}
    elif name == "penalties":
        settings = {"reg_alpha": 50.0, "reg_lambda": 300.0, "min_split_gain": 20.0, "max_depth": 5}
    return x, y, kind, settings, extra, loss


CASES = "regression binary multiclass poisson tweedie rare categories missing sampling weights penalties"


@pytest.mark.parametrize("rows", [4000, 40_000])  # on both sides of the size where coarse bins begin
@pytest.mark.parametrize("name", CASES.split())
def test_as_accurate_as_float_training_and_loads_in_lightgbm(name, rows):
    x, y, kind, settings, extra, loss = hard_case(name, rows)
    settings |= {"n_estimators": 50, "num_leaves": 15, "n_jobs": 1}
    results = []
    for seed in range(8 if name == "sampling" else 1):  # the draw of columns moves the loss by 3%
        ours = getattr(boost, kind)(**settings, random_state=seed)
        theirs = getattr(lightgbm, f"LGBM{kind}")(**settings, random_state=seed, verbose=-1)
        models = [each.fit(x[:rows], y[:rows], **extra) for each in (ours, theirs)]
        results.append(
            [loss(y[rows:], getattr(each, "predict_proba", each.predict)(x[rows:])) for each in models]
        )
    mine, peer = np.mean(results, axis=0)
    assert mine < (1.03 if rows > 4000 else 1.07) * peer
    loaded = lightgbm.Booster(model_str=ours.booster_.model_to_string())
    some = x[rows : rows + 2000]
    np.testing.assert_allclose(ours.booster_.predict(some), loaded.predict(some, num_threads=1), 0, 1e-9)


def test_ranks_as_well_as_lightgbm():
    x, s, rng = table(12_000)
    y, group = np.digitize(s + rng.normal(size=len(s)), [0, 1, 2, 3]), [20] * 300
    settings = {"n_estimators": 40, "n_jobs": 1}
    ours = Ranker(**settings).fit(
        x[:6000], y[:6000], group=group, eval_set=[(x[6000:], y[6000:])], eval_group=[group]
    )
    theirs = lightgbm.LGBMRanker(**settings, verbose=-1).fit(x[:6000], y[:6000], group=group)
    gains = (2.0 ** y[6000:] - 1).reshape(-1, 20)
    mine, peer = (
        metrics.ndcg_score(gains, each.predict(x[6000:]).reshape(-1, 20), k=5) for each in (ours, theirs)
    )
    assert mine > peer - 0.01
    assert ours.score(x[6000:], y[6000:], group) == pytest.approx(mine, abs=2e-3)
    assert ours.evals_result_["valid_0"]["ndcg"][-1] == pytest.approx(mine, abs=2e-3)


@pytest.mark.parametrize("bins", [2, 4, 64])
@pytest.mark.parametrize("width", [3, 37])
def test_first_split_is_the_best_for_the_public_codes(bins, width):
    """Enough rows to overflow a narrow word, with a lopsided feature, and more features than one group."""
    rng = np.random.default_rng(1)
    x = rng.integers(0, 9, (70_000, width)) * (rng.random((70_000, width)) < 0.3)
    y = np.where(x[:, -1] > 4, 1.0, -1.0) * rng.uniform(0.9, 1, len(x))
    model = Regressor(n_estimators=1, num_leaves=2, num_grad_quant_bins=bins, adaptive_quant_bins=False).fit(
        x, y
    )
    grad = (y.mean() - y).astype(np.float32)
    stats = GradientStats.collect(grad, np.ones(len(y)))
    codes = stats.quantize(grad, np.ones(len(y)), bins, constant_hessian=True)[0] * stats.scales(bins)[0]
    gains = {
        (feature, cut + 0.5): sum(codes[side].sum() ** 2 / side.sum() for side in (left, ~left))
        for feature in range(width)
        for cut in range(8)
        for left in [x[:, feature] <= cut]
    }
    (tree,), best = trees_of(model), max(gains, key=gains.get)
    assert (tree.feature[0], tree.threshold[0]) == pytest.approx(best)
    assert tree.gain[0] == pytest.approx(gains[best] - codes.sum() ** 2 / len(y), rel=1e-6)


def test_leaves_are_renewed_from_unrounded_gradients():
    x, y, rng = table(3000)
    weights = rng.random(len(y))
    settings = {"learning_rate": 0.5, "reg_lambda": 2.0, "reg_alpha": 1.0, "num_grad_quant_bins": 2}
    model = Regressor(n_estimators=3, adaptive_quant_bins=False, **settings).fit(x, y, weights)
    leaves, residual = leaves_of(model, x)[:, 2], y - model.predict(x, num_iteration=2)
    sums = np.bincount(leaves, weights * residual)
    expected = 0.5 * np.sign(sums) * np.maximum(abs(sums) - 1, 0) / (np.bincount(leaves, weights) + 2)
    np.testing.assert_allclose(trees_of(model)[2].value, expected, atol=1e-5)


@pytest.mark.parametrize("least", [1, 25])
@pytest.mark.parametrize("name", ["tweedie", "rare", "weights", "categories"])
def test_no_child_is_under_its_minimum_when_hessians_round_to_zero(name, least):
    x, y, kind, settings, extra, _ = hard_case(name, 2000)
    coarse = {"num_grad_quant_bins": 2, "adaptive_quant_bins": False, "min_data_per_group": 1}
    model = getattr(boost, kind)(n_estimators=20, min_child_samples=least, **coarse, **settings)
    model.fit(x[:2000], y[:2000], **extra)
    for tree, leaves in zip(trees_of(model), leaves_of(model, x[:2000]).T, strict=True):
        assert np.bincount(leaves).tolist() == tree.count.tolist()
        assert tree.count.min() >= least
    assert model.feature_importances_.sum() > 40


@pytest.mark.parametrize("name", ["multiclass", "tweedie", "categories", "sampling", "outliers", "quantile"])
def test_same_model_on_any_number_of_threads(name):
    x, y, kind, settings, extra, _ = hard_case(name, 70_001)
    models = [
        getattr(boost, kind)(n_estimators=3, n_jobs=threads, subsample_for_bin=9000, **settings)
        .fit(x[:70_001], y[:70_001], **extra)
        .booster_
        for threads in (1, 2, 5)
    ]
    assert models[0] == models[1] == models[2]
    assert np.array_equal(models[0].predict(x, n_jobs=1), models[0].predict(x, n_jobs=3))


def test_sampling_takes_its_share_and_follows_the_seed():
    x, y, _ = table(5000, 10)
    settings = {"n_estimators": 6, "subsample": 0.3, "subsample_freq": 2, "colsample_bytree": 0.3}
    model = Regressor(**settings).fit(x, y)
    counts = [tree.count.sum() for tree in trees_of(model)]
    assert counts[0] == counts[1] != counts[2] == counts[3]
    assert np.mean(counts) == pytest.approx(1500, rel=0.05)
    assert max(len(set(tree.feature)) for tree in trees_of(model)) == 3
    assert model.booster_ != Regressor(**settings, random_state=1).fit(x, y).booster_


@pytest.mark.parametrize(
    ("name", "metric", "oracle"),
    [
        ("regression", "l2", metrics.mean_squared_error),
        ("missing", "rmse", metrics.root_mean_squared_error),
        ("categories", "l1", metrics.mean_absolute_error),
        ("binary", "auc", metrics.roc_auc_score),
        ("binary", "binary_logloss", metrics.log_loss),
        ("multiclass", "multi_logloss", metrics.log_loss),
    ],
)
def test_early_stopping_keeps_the_best_round(name, metric, oracle):
    x, y, kind, _, extra, _ = hard_case(name, 1000)
    weights = np.linspace(0.1, 2, 1000)
    model = getattr(boost, kind)(n_estimators=500, learning_rate=0.3, early_stopping_rounds=4, metric=metric)
    model.fit(x[:1000], y[:1000], eval_set=[(x[1000:], y[1000:])], eval_sample_weight=[weights], **extra)
    history = model.evals_result_["valid_0"][metric]
    best = max(history) if metric == "auc" else min(history)
    assert len(history) - 4 == model.best_iteration_ == history.index(best) + 1
    assert oracle(y[1000:], model.booster_.predict(x[1000:]), sample_weight=weights) == pytest.approx(
        best, 1e-4
    )


@pytest.mark.parametrize(
    "column",
    [
        [0.0, np.nan],
        [1.0, np.inf],
        [-np.inf, 1.0],
        [np.inf, np.nan],
        [1.0, np.nextafter(1.0, 2.0)],
        [-1.7e308, 1.7e308],
    ],
)
def test_any_two_values_can_be_told_apart(column):
    x, y = np.tile(column, 50)[:, None], np.tile([0, 1], 50)
    model = Classifier(n_estimators=5).fit(x, y)
    assert np.array_equal(model.predict(x), y)
    assert np.array_equal(leaves_of(model, x)[:, 0], y)


def test_bins_are_even_and_a_heavy_value_gets_its_own():
    from bitwright.boost.binning.bins import find_bins
    from bitwright.boost.places import RowPlace
    from bitwright.boost.schema import Schema
    from bitwright.support.cluster import SOLO
    from bitwright.support.threads import Pool

    rng = np.random.default_rng(0)
    x = rng.standard_normal((50_000, 2))
    x[::2, 1] = 0
    bins = find_bins(x, RowPlace((range(len(x)),), len(x)), Schema(("a", "b")), Settings(), Pool(1), SOLO)
    even, lopsided = (np.bincount(np.searchsorted(bins.edges_of(f), x[:, f])) for f in (0, 1))
    assert (len(even), np.ptp(even)) == (255, 1)
    assert 25_000 <= lopsided.max() < 25_100
    assert len(lopsided) > 250
    assert np.sort(lopsided)[-2] < 200


def test_logistic_gradients_match_numpy():
    scores = np.linspace(-30, 30, 10_001, dtype=np.float32)
    grad, hess = np.empty((2, len(scores)), np.float32)
    losses.logistic(scores, np.zeros_like(scores), grad, hess)
    odds = np.exp(-scores.astype(np.float64))
    np.testing.assert_allclose([grad, hess], [1 / (1 + odds), odds / (1 + odds) ** 2], rtol=1e-6)


def test_constant_labels_and_features():
    assert Regressor(n_estimators=2).fit(np.zeros((50, 2)), np.full(50, 3.0)).predict([[1, 2]]) == [3.0]
    assert Regressor(n_estimators=2).fit(np.full((50, 1), np.nan), np.arange(50)).predict([[1]]) == [24.5]


def test_divergence_is_reported():
    x, y, _ = table(200)
    with pytest.raises(InputError, match="learning_rate"):
        Regressor(learning_rate=1e6).fit(x, y)


def test_resumes_from_a_checkpoint_and_refuses_anothers(tmp_path, monkeypatch):
    from bitwright.boost.formats.checkpoint import Checkpoint

    x, y, _, _, extra, _ = hard_case("categories", 1000)
    y, path, save = np.digitize(y, [-1, 1]), tmp_path / "run", Checkpoint.save_if_due
    model = Classifier(n_estimators=9, subsample=0.5, subsample_freq=3)
    extra |= {"eval_set": [(x[:300], y[:300])]}
    expected, history = model.fit(x, y, **extra).booster_, model.evals_result_
    rounds = []

    def save_and_stop(self, ensemble, history):
        self.interval = 0
        save(self, ensemble, history)
        rounds.append(len(history))
        if len(history) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save_if_due", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, y, checkpoint=path, **extra)
    whole = path.read_bytes()
    with pytest.raises(InputError, match="other data or settings"):
        model.fit(x[::-1], y[::-1], checkpoint=path, **extra)
    rng = np.random.default_rng(0)
    for cut in rng.integers(200, len(whole), 10):
        path.write_bytes(whole[:cut] + whole[cut + rng.choice([1, 10**9]) :])
        with pytest.raises(InputError, match="not a whole checkpoint"):
            model.fit(x, y, checkpoint=path, **extra)
    path.write_bytes(whole.replace(b'"version": 3', b'"version": 4', 1))
    with pytest.raises(InputError, match="newer"):
        model.fit(x, y, checkpoint=path, **extra)
    path.write_bytes(whole)
    assert model.fit(x, y, checkpoint=path, **extra).booster_ == expected
    assert (model.evals_result_, rounds, path.exists()) == (history, list(range(1, 10)), False)


@pytest.mark.heavy
def test_kernels_stay_in_bounds(tmp_path):
    """Compiles every kernel again with bounds checks, which takes about a minute."""
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("learner", "options", "real_tables")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *files], env=checked, check=True)


def test_settings_are_checked_once_and_then_fixed():
    settings = Settings("L2", num_leaves=np.int8(5), learning_rate=1)
    assert (settings.objective, type(settings.num_leaves), type(settings.learning_rate)) == (
        "regression",
        int,
        float,
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        settings.num_leaves = 7
    with pytest.raises(InputError, match="num_leaves is 1"):
        dataclasses.replace(settings, num_leaves=1)


def test_categories_beyond_the_bins_are_logged(caplog):
    x = np.r_[np.arange(200.0) % 4, 4:10][:, None]
    with caplog.at_level("INFO", "bitwright"):
        Regressor(n_estimators=1, max_bin=4).fit(x, x[:, 0], categorical_feature=[0])
    assert "All but 4 categories of 'Column_0'" in caplog.text
