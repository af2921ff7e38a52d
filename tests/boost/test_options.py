"""The options that bear LightGBM's names, each beside LightGBM."""

import tracemalloc

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn import metrics

from bitwright import BitwrightWarning, InputError, boost
from bitwright.boost import Classifier, Model, Regressor

QUICK = {"n_estimators": 20, "learning_rate": 0.25, "num_leaves": 10, "n_jobs": 1}


def table(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 4))
    return x, x[:, 0] + np.sin(3 * x[:, 0]) - x[:, 1] + x[:, 2] ** 2 + rng.standard_t(3, rows) / 2


(X, Y), (FRESH, TRUTH) = table(3000, 0), table(2000, 1)


def pair(kind="Regressor", **settings):
    settings = QUICK | settings
    return getattr(boost, kind)(**settings), getattr(lightgbm, f"LGBM{kind}")(**settings, verbose=-1)


def in_lightgbm(model):
    return lightgbm.Booster(model_str=model.booster_.model_to_string())


@pytest.mark.parametrize("weights", [None, np.linspace(0, 3, len(Y))])
@pytest.mark.parametrize(
    ("objective", "alpha"), [("l1", 0.9), ("huber", 0.9), ("huber", 3), ("quantile", 0.1), ("quantile", 0.8)]
)
def test_robust_objectives_and_their_metrics(objective, alpha, weights):
    ours, theirs = pair(objective=objective, alpha=alpha)
    for each in (ours, theirs):
        each.fit(X, Y, weights, eval_set=[(FRESH, TRUTH)])
    (mine,), (peer,) = (each.evals_result_["valid_0"].values() for each in (ours, theirs))
    assert mine[-1] < 1.05 * peer[-1]
    guess = in_lightgbm(ours).predict(FRESH)
    loss = {
        "l1": metrics.mean_absolute_error(TRUTH, guess),
        "huber": special.huber(alpha, guess - TRUTH).mean(),
        "quantile": metrics.mean_pinball_loss(TRUTH, guess, alpha=min(alpha, 1)),
    }
    assert mine[-1] == pytest.approx(loss[objective], 1e-9)


def test_a_quantiles_leaves_are_weighted_quantiles():
    weights = np.arange(len(Y)) % 4
    model = Regressor(objective="quantile", alpha=0.75, n_estimators=1, learning_rate=1).fit(X, Y, weights)
    leaves, guess = in_lightgbm(model).predict(X, pred_leaf=True).ravel(), model.predict(X)
    for own in leaves == np.unique(leaves)[:, None]:
        wanted = np.quantile(Y[own], 0.75, weights=weights[own], method="inverted_cdf")
        assert guess[own][0] == pytest.approx(wanted, abs=1e-5)


def squared(y, scores, weight):
    return (scores - y) * weight, weight


def softmax(y, scores):
    chances = special.softmax(scores, axis=1)
    return chances - np.eye(3)[y.astype(int)], 1.5 * chances * (1 - chances)


def test_a_function_as_the_objective():
    weights = np.linspace(0.5, 2, len(Y), dtype=np.float32)
    ours, theirs = (each.fit(X, Y, weights) for each in pair(objective=squared))
    assert ours.score(FRESH, TRUTH) > theirs.score(FRESH, TRUTH) - 0.01
    np.testing.assert_allclose(in_lightgbm(ours).predict(FRESH), ours.predict(FRESH), 0, 1e-9)
    built_in = Regressor(**QUICK).fit(X, Y, weights, init_score=np.zeros(len(Y)))
    np.testing.assert_allclose(built_in.predict(FRESH), ours.predict(FRESH), atol=1e-4)


def test_a_function_for_several_classes():
    y, truth = np.digitize(Y, [0, 2]), np.digitize(TRUTH, [0, 2])
    models = [each.fit(X, y) for each in pair("Classifier", objective=softmax)]
    chances = (special.softmax(each.predict(FRESH, raw_score=True), axis=1) for each in models)
    ours, theirs = (metrics.log_loss(truth, each) for each in chances)
    assert ours < 1.05 * theirs
    with pytest.raises(InputError, match=r"raw scores.*decision_function"):
        models[0].predict_proba(FRESH)


def test_an_objective_that_takes_no_weights_is_weighted():
    weights = 2.0 ** (np.arange(len(Y)) % 3)
    unweighted = Regressor(**QUICK, objective=lambda y, scores: (scores - y, np.ones_like(y)))
    weighted = Regressor(**QUICK, objective=squared)
    assert unweighted.fit(X, Y, weights).booster_ == weighted.fit(X, Y, weights).booster_


@pytest.mark.parametrize("objective", ["regression", "huber", "quantile", "poisson"])
def test_monotone_constraints_hold_everywhere(objective):
    x, y = np.where(X > 2, np.nan, X), Y.clip(-5) + 5
    ours, theirs = pair(objective=objective, monotone_constraints=[1, -1, 0, 0])
    ours.fit(x, y)
    for feature, direction in enumerate([1, -1]):
        grid = np.repeat(FRESH[:40, None], 200, axis=1)
        grid[..., feature] = np.linspace(-4, 4, 200)
        steps = direction * np.diff(ours.predict(grid.reshape(-1, 4)).reshape(40, 200))
        assert steps.min() >= 0 < steps.max()
    if objective != "quantile":  # LightGBM refuses to constrain it
        assert ours.score(FRESH, TRUTH + 5) > theirs.fit(x, y).score(FRESH, TRUTH + 5) - 0.02


def test_an_init_model_that_breaks_a_constraint_is_refused():
    rising = Regressor(**QUICK, monotone_constraints=[1, 0, 0, 0])
    for earlier in (*pair(), Regressor(**QUICK, monotone_constraints=[0, -1, 0, 0])):
        with pytest.raises(InputError, match="init_model breaks the monotone constraint on 'Column_0'"):
            rising.fit(X, Y, init_model=earlier.fit(X, Y))


@pytest.mark.parametrize("method", ["ours", "basic", "intermediate", "advanced"])
def test_a_monotone_init_model_stays_so(method):
    x = np.c_[X[:, :3], np.digitize(X[:, 3], [-1, 0, 1])]
    ours, theirs = pair(monotone_constraints=[1, -1, 0, 0])
    earlier = ours if method == "ours" else theirs.set_params(monotone_constraints_method=method)
    earlier.fit(x, Y + x[:, 3] % 2, categorical_feature=[3])
    ours.fit(x, Y, categorical_feature=[3], init_model=earlier)
    grid = np.repeat(x[:40, None], 200, axis=1)
    grid[..., 0] = np.linspace(-4, 4, 200)
    assert np.diff(ours.predict(grid.reshape(-1, 4)).reshape(40, 200)).min() >= 0


def test_constraints_may_name_their_features():
    data = pd.DataFrame(X, columns=list("abcd"))
    forms = [0, -1, 0, 0], {"b": -1}, "b:-1", "0,-1,0,0", None
    first, *rest, free = (Regressor(**QUICK, monotone_constraints=each).fit(data, Y) for each in forms)
    assert all(each.booster_ == first.booster_ != free.booster_ for each in rest)


def paths(node, above=frozenset()):
    """The features on each path through one of LightGBM's dumped trees."""
    if "split_feature" not in node:
        return {above}
    above |= {node["split_feature"]}
    return paths(node["left_child"], above) | paths(node["right_child"], above)


def all_paths(booster):
    return set().union(*(paths(tree["tree_structure"]) for tree in booster.dump_model()["tree_info"]))


@pytest.mark.parametrize("groups", [[[0, 1], [1, 2], [3]], [[0], [1], [2], [3]]])
def test_interaction_constraints_hold_on_every_path(groups):
    y, truth = (labels + x[:, 1] * (x[:, 0] + x[:, 2]) for x, labels in ((X, Y), (FRESH, TRUTH)))
    ours, theirs = (each.fit(X, y) for each in pair(interaction_constraints=groups, min_child_samples=100))
    found = all_paths(in_lightgbm(ours))
    assert all(any(path <= set(group) for group in groups) for path in found)
    assert {frozenset(group) for group in groups[:2]} <= found
    mine, peer = (metrics.mean_squared_error(truth, each.predict(FRESH)) for each in (ours, theirs))
    assert mine < 1.03 * peer


def test_groups_may_be_names_or_text_and_a_feature_in_none_is_left_out():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(a=0.0)  # a constant column gets no bins
    models = []
    for groups in ([[0, 1], [3]], [{"b", "a"}, ("d",)], "[a, 1],[d]"):
        with pytest.warns(BitwrightWarning, match="such as 'c', are in no group"):
            models.append(Regressor(**QUICK, interaction_constraints=groups).fit(frame, Y).booster_)
    assert models == models[:1] * 3
    assert (models[0].feature_importance() > 0).tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    "groups", [[0, 1], ["ab"], [[]], [[0.5]], [[True]], "0,1", 3, [[4]], [[-1]], [["z"]]]
)
def test_bad_groups_are_refused(groups):
    with pytest.raises(InputError, match="interaction_constraints"):
        Regressor(interaction_constraints=groups).fit(X, Y)


def test_an_init_model_must_keep_the_groups():
    model = Regressor(**QUICK, interaction_constraints=[[0, 1], [2, 3]])
    with pytest.raises(InputError, match="Tree 0 of init_model has a path that tests"):
        model.fit(X, Y, init_model=Regressor(**QUICK).fit(X, Y))
    assert model.fit(X, Y, init_model=model.fit(X, Y).booster_).best_iteration_ == 40


@pytest.mark.parametrize("patience", [None, 3])
def test_best_score_is_that_of_the_model(patience):
    earlier = Regressor(**QUICK | {"n_estimators": 2}).fit(X, Y)
    model = Regressor(**QUICK | {"learning_rate": 0.9}, metric=["l2", "l1"], early_stopping_rounds=patience)
    model.fit(X, Y, eval_set=[(X, Y), (FRESH, TRUTH)], init_model=earlier)
    assert (model.best_iteration_ < 22) == bool(patience)
    for name, x, y in (("valid_0", X, Y), ("valid_1", FRESH, TRUTH)):
        errors = model.predict(x) - y
        assert model.best_score_[name] == pytest.approx(
            {"l2": np.mean(errors**2), "l1": np.abs(errors).mean()}
        )
    assert earlier.best_score_ == {}


def test_init_score_is_an_offset_that_predictions_leave_out():
    exposure = np.random.default_rng(2).uniform(1, 20, len(Y))
    y = np.random.default_rng(3).poisson(exposure * np.exp(X[:, 0] / 2))
    scores = {"init_score": np.log(exposure), "eval_init_score": [np.log(exposure)]}
    ours, theirs = (each.fit(X, y, eval_set=[(X.copy(), y)], **scores) for each in pair(objective="poisson"))
    np.testing.assert_allclose(*(each.evals_result_["valid_0"]["poisson"] for each in (ours, theirs)), 2e-3)
    assert np.median(np.abs(ours.predict(FRESH) / theirs.predict(FRESH) - 1)) < 0.02


@pytest.mark.parametrize("kind", ["Regressor", "Classifier"])
def test_init_model_goes_on_as_one_run_would(kind, tmp_path):
    y, make = Y if kind == "Regressor" else np.digitize(Y, [0, 2]), getattr(boost, kind)
    whole = make(n_estimators=7, subsample=0.5, subsample_freq=2).fit(X, y)
    first = make(n_estimators=3, subsample=0.5, subsample_freq=2).fit(X, y)
    first.booster_.save_model(tmp_path / "m.txt")
    for earlier in (tmp_path / "m.txt", first.booster_, first):
        assert first.set_params(n_estimators=4).fit(X, y, init_model=earlier).booster_ == whole.booster_
        first.booster_ = Model.load(tmp_path / "m.txt")


def test_init_model_may_be_lightgbms():
    start = pair(n_estimators=3)[1].fit(X, Y)
    ours, theirs = (each.fit(X, Y, init_model=start) for each in pair())
    assert ours.booster_.rounds == theirs.booster_.num_trees() == 23
    np.testing.assert_allclose(ours.predict(FRESH, num_iteration=3), start.predict(FRESH), 0, 1e-9)
    assert ours.score(FRESH, TRUTH) > theirs.score(FRESH, TRUTH) - 0.01
    with pytest.raises(InputError, match="other features"):
        ours.fit(X[:, :3], Y, init_model=start)
    with pytest.raises(InputError, match="same objective"):
        Classifier().fit(X, Y > 0, init_model=start)


def test_a_list_of_metrics_and_verbose(capsys):
    def worst(y, guess):
        return "worst", np.abs(y - guess).max(), False

    ours, theirs = pair("Classifier")
    sets = {"eval_set": [(X[:500], Y[:500] > 0), (FRESH, TRUTH > 0)]}
    for each in (ours.set_params(verbose=10), theirs):
        each.fit(X, Y > 0, **sets, eval_metric=["auc", "binary_logloss", worst])
    for name in ("valid_0", "valid_1"):
        assert set(ours.evals_result_[name]) == set(theirs.evals_result_[name])
        for metric, values in ours.evals_result_[name].items():
            np.testing.assert_allclose(values, theirs.evals_result_[name][metric], 0.1)
    lines, auc = capsys.readouterr().out.splitlines(), ours.evals_result_["valid_1"]["auc"]
    assert [line.split("\t")[0] for line in lines] == ["[10]", "[20]"]
    assert f"valid_1's auc: {auc[9]:g}" in lines[0]


@pytest.mark.parametrize("first_only", [False, True])
def test_any_metric_that_stalls_stops_training(first_only):
    def stuck(y, guess):
        return "stuck", 1.0, True

    ours, theirs = pair(n_estimators=8, early_stopping_rounds=3, first_metric_only=first_only)
    for each in (ours, theirs):
        each.fit(X, Y, eval_set=[(FRESH, TRUTH)], eval_metric=["l2", stuck])
    assert ours.best_iteration_ == theirs.best_iteration_ == (8 if first_only else 1)


def test_more_than_255_bins():
    x = np.c_[np.arange(12_000) % 3000, np.resize(X[:-1, 0], 12_000)]
    x[::50, 0] = np.nan
    y = (x[:, 0] == 1501) * 100 + x[:, 1]
    ours, theirs = (
        each.fit(x, y, eval_set=[(x.copy(), y)]) for each in pair(max_bin=4000, min_child_samples=2)
    )
    mine, peer = (each.evals_result_["valid_0"]["l2"][-1] for each in (ours, theirs))
    assert mine == pytest.approx(metrics.mean_squared_error(y, in_lightgbm(ours).predict(x)))
    assert mine < 1.2 * peer
    assert ours.set_params(max_bin=255).fit(x, y).score(x, y) < 0.6


def sparse_table(rows, width, density):
    rng = np.random.default_rng(0)
    x = sparse.random_array((rows, width), density=density, rng=rng, data_sampler=rng.standard_normal)
    x = sparse.hstack([rng.standard_normal((rows, 1)), x], format="csr")
    return x, x[:, :12] @ np.linspace(1, 6, 12)


def test_sparse_rows_give_the_model_of_dense_ones():
    x, y = sparse_table(3000, 60, 0.05)
    x.data[::40], y[0] = np.nan, 100
    ours, theirs = (each.fit(x, y, eval_set=[(x.copy(), y)]) for each in pair())
    mine, peer = (each.evals_result_["valid_0"]["l2"][-1] for each in (ours, theirs))
    assert mine < 1.05 * peer
    assert mine == pytest.approx(metrics.mean_squared_error(y, in_lightgbm(ours).predict(x.toarray())))
    for form in (x.toarray(), sparse.csc_matrix(x), x.tocoo()):
        assert Regressor(**QUICK).fit(form, y).booster_ == ours.booster_
        assert np.array_equal(ours.predict(form), ours.booster_.predict(x))


def test_sparse_rows_are_never_dense():
    x, y = sparse_table(20_000, 2000, 0.002)
    model = Regressor(n_estimators=2, num_leaves=4, n_jobs=1).fit(x[:500], y[:500])  # compiles
    tracemalloc.start()
    model.fit(x, y).predict(x, pred_contrib=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.shape[0] * x.shape[1] / 2  # under half a byte a cell


@pytest.mark.parametrize("classes", [2, 3])
def test_sparse_contributions_are_laid_out_as_lightgbms(classes):
    x, y = sparse_table(600, 40, 0.08)
    model = Classifier(n_estimators=3).fit(x, np.digitize(y, [0, 1]).clip(0, classes - 1))
    found = model.predict(x, pred_contrib=True), in_lightgbm(model).predict(x, pred_contrib=True)
    ours, theirs = (sparse.hstack(each if classes > 2 else [each]).toarray() for each in found)
    np.testing.assert_allclose(ours, theirs, 0, 1e-9)
