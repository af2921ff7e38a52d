import copy
import dataclasses
import math
import pickle

import pytest

from bitwright import AnalysisConfig, EfficiencyWeights, InputError, NormalizationFactors


@pytest.mark.parametrize(
    ("config", "numbers"),
    [
        (AnalysisConfig(), (0.05, 0.05, 0.01, 5)),
        (AnalysisConfig.conservative(), (0.02, 0.02, 0.005, 2)),
        (AnalysisConfig.aggressive(), (0.1, 0.1, 0.05, 10)),
        (AnalysisConfig.with_sensitivity_thresholds(0.2, 0.3, 0.1), (0.2, 0.3, 0.1, 5)),
    ],
)
def test_presets(config, numbers):
    assert dataclasses.astuple(config) == (*numbers, (0.5, 0.3, 0.2), (8, 10))


def test_efficiency():
    assert AnalysisConfig().efficiency(0.98, 4, 2) == pytest.approx(0.68)
    assert AnalysisConfig.with_efficiency_weights(5, 3, 2).efficiency(0.98, 4, 2) == pytest.approx(0.68)
    assert AnalysisConfig().efficiency(1, 80, 100) == pytest.approx(1)


def test_is_a_frozen_value():
    config = AnalysisConfig.with_efficiency_weights(1, 2, 3)
    assert config == copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) != AnalysisConfig()
    assert "size=2" in repr(config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.fp32_threshold = 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: AnalysisConfig(sensitivity_threshold=-0.1),
        lambda: AnalysisConfig(max_accuracy_drop_percent=math.nan),
        lambda: AnalysisConfig(efficiency_weights=(1, 1, 1)),
        lambda: AnalysisConfig.with_sensitivity_thresholds(0.1, math.nan, 0.1),
        lambda: EfficiencyWeights(0, 0, 0),
        lambda: EfficiencyWeights(size=-1),
        lambda: NormalizationFactors(0),
    ],
)
def test_bad_values(make):
    with pytest.raises(InputError):
        make()
