"""Steps stay bounded where the hessian is near 0, and are left alone where it is not."""

from functools import partial

import lightgbm
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from bitwright import InputError
from bitwright.boost import Classifier, Regressor
from bitwright.boost.formats.checkpoint import Checkpoint

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4000, 3))
Y = 10 * X[:, 0] + RNG.standard_normal(4000)
BURSTS = RNG.poisson(np.where(X[:, 1] > 2.5, 2000, 0.05)).astype(float)
QUICK = {"n_estimators": 40, "num_leaves": 8, "n_jobs": 1}


def softmax(y, scores):
    chances = special.softmax(scores, axis=1)
    return chances - np.eye(scores.shape[1])[y.astype(int)], chances * (1 - chances)


def poisson(y, scores):
    return np.exp(scores) - y, np.exp(scores)


def huber(y, scores, delta=1.0):
    return (scores - y).clip(-delta, delta), np.abs(scores - y) < delta


def log_cosh(y, scores):
    slope = np.tanh(scores - y)
    return slope, 1 - slope**2


def cauchy(y, scores):
    error = scores - y
    return error / (1 + error**2), (1 - error**2) / (1 + error**2) ** 2


def absolute(y, scores):
    return np.sign(scores - y), np.full_like(y, 1e-5)


@pytest.mark.parametrize("objective", [None, softmax])
def test_rare_classes_beat_a_constant(objective):
    rng = np.random.default_rng(0)
    shares = np.arange(1, 21) ** -2.5
    y = rng.choice(20, 4000, p=shares / shares.sum())
    y[:20] = range(20)
    x = rng.standard_normal((20, 6))[y] + rng.standard_normal((4000, 6))
    model = Classifier(**QUICK, objective=objective).fit(x[:2000], y[:2000])
    chances = special.softmax(model.decision_function(x[2000:]), axis=1)
    constant = -np.log(np.bincount(y[:2000]) / 2000)[y[2000:]].mean()
    assert metrics.log_loss(y[2000:], chances, labels=range(20)) < constant


@pytest.mark.parametrize("objective", ["poisson", "tweedie", poisson])
def test_bursts_of_counts_beat_a_constant(objective):
    model = Regressor(**QUICK, objective=objective, tweedie_variance_power=1.001).fit(X, BURSTS)
    means = np.exp(model.predict(X, raw_score=True))
    constant = metrics.mean_poisson_deviance(BURSTS, np.full_like(BURSTS, BURSTS.mean()))
    assert metrics.mean_poisson_deviance(BURSTS, means) < constant / 4


@pytest.mark.parametrize("objective", [huber, log_cosh, cauchy, absolute])
@pytest.mark.parametrize("shift", [0, 30])
def test_an_objective_with_little_curvature_stays_among_the_labels(objective, shift):
    y = Y + shift
    found = Regressor(**QUICK, objective=objective).fit(X, y).predict(X)
    assert np.abs(found).max() < 1.5 * np.abs(y).max()
    assert np.abs(found - y).mean() < np.abs(y).mean()


@pytest.mark.parametrize("hessian", [0, -1, 1e-9])
def test_an_objective_with_no_curvature_is_refused(hessian):
    model = Regressor(objective=lambda y, scores: (np.sign(scores - y), np.full_like(y, hessian)))
    with pytest.raises(InputError, match="return hessians of 1"):
        model.fit(X, Y)


@pytest.mark.parametrize(
    ("make", "y"),
    [
        (Classifier, Y > 0),
        (partial(Regressor, objective="poisson"), np.abs(Y)),
        (partial(Regressor, objective=lambda y, s: (s - y, np.ones_like(y)), learning_rate=1), 1e6 * Y),
    ],
)
def test_ordinary_steps_are_left_alone(make, y):
    default = make(**QUICK).fit(X, y)
    unbounded = make(**QUICK, max_delta_step=0).fit(X, y)
    assert np.array_equal(default.predict(X, raw_score=True), unbounded.predict(X, raw_score=True))


def test_max_delta_step_means_what_it_does_in_lightgbm():
    settings = {"n_estimators": 3, "max_delta_step": 2, "n_jobs": 1}
    x = (X[:, :1] > 1).astype(float)
    theirs = lightgbm.LGBMRegressor(**settings, verbose=-1).fit(x, Y)
    np.testing.assert_allclose(Regressor(**settings).fit(x, Y).predict(x), theirs.predict(x), 0, 1e-6)
    with pytest.raises(InputError, match="max_delta_step is -1"):
        Regressor(max_delta_step=-1).fit(x, Y)


def test_a_checkpoint_knows_functions_by_what_they_compute(tmp_path, monkeypatch):
    def fit(delta=20.0, power=1, checkpoint=tmp_path / "run"):
        def error(y, guess):
            return "error", np.mean(np.abs(y - guess) ** power), False

        model = Regressor(**QUICK | {"n_estimators": 6}, objective=partial(huber, delta=delta), metric=error)
        return model.fit(X, Y, eval_set=[(X[:99], Y[:99])], checkpoint=checkpoint).booster_

    def save_and_stop(self, ensemble, history, save=Checkpoint.save_if_due):
        self.interval = 0
        save(self, ensemble, history)
        if len(history) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save_if_due", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        fit()
    with pytest.raises(InputError, match="another objective"):
        fit(delta=21.0)
    with pytest.raises(InputError, match="another metric"):
        fit(power=2)
    assert fit() == fit(checkpoint=None)
