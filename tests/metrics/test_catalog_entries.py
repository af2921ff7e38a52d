"""The list of built-in metrics, and what one more line in it brings."""

import numpy as np
import pytest
from scoring import Case

from bitwright import InputError
from bitwright.metrics import Metric, catalog
from bitwright.metrics.bounds import bounded_score, jackknife_ratio
from bitwright.metrics.fitting import once

LOGITS = {"logits": np.random.default_rng(0).normal(size=(16, 2))}


@pytest.mark.parametrize("name", catalog.ENTRIES)
def test_every_entry_fits_a_model_or_says_what_it_needs(name):
    try:
        case = Case(name, LOGITS)
    except InputError as error:
        assert f"The {name} metric needs" in str(error)
    else:
        assert case.metric.metric_names == (name,)
        assert case.score(LOGITS).drop == pytest.approx(0, abs=1e-6)


class ChangedTokens(Metric):
    name = "tokens"
    description = "the share of tokens that change"
    outputs = ("tokens",)

    def __init__(self, evidence):
        pass

    def digest(self, batch, outputs):
        return outputs["tokens"]

    def distance(self, batch, digest, outputs):
        return self.observe(batch, digest, outputs).mean()

    def observe(self, batch, digest, outputs):
        return (outputs["tokens"] != digest).mean(axis=1)

    def score(self, observed, samples):
        return bounded_score(jackknife_ratio(np.concatenate(observed), np.ones(samples)), samples, {})


@pytest.mark.parametrize("asked", ["tokens", "auto"])
def test_a_new_entry_can_be_asked_for_and_recognizes_its_own_models(asked, monkeypatch):
    def recognize(evidence):
        return "It writes tokens." if "tokens" in evidence.outputs[0] else None

    monkeypatch.setitem(catalog.ENTRIES, "tokens", catalog.Entry("tokens", once(ChangedTokens), recognize))
    monkeypatch.setitem(catalog.RECOGNIZERS, "tokens", recognize)
    outputs = LOGITS | {"tokens": np.tile([1, 2, 3, 4], (16, 1))}
    case = Case(asked, outputs)
    assert case.criteria == [("tokens", "tokens", 1), ("error", "logits", 5)]
    assert case.score(outputs | {"tokens": np.tile([1, 2, 3, 5], (16, 1))}).parts[0].drop == 25
    assert Case("auto", LOGITS).metric.name == "class"
