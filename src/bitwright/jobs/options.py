"""Turns a caller's arguments into one checked request."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from bitwright.calibration.archive import origins
from bitwright.errors import InputError
from bitwright.files import PathLike
from bitwright.metrics import Metric, check_metric
from bitwright.recipes.plan import Plan
from bitwright.recipes.targets import Target, target_of
from bitwright.records import AnalysisConfig, Reading, Settings, check_number, parse_runtime, parse_size
from bitwright.stages.prepare import MetricChoice

Paths = PathLike | Iterable[PathLike] | None
PRESETS = {"conservative": AnalysisConfig.conservative, "aggressive": AnalysisConfig.aggressive}


@dataclass(frozen=True, eq=False)
class Request:
    settings: Settings
    reading: Reading
    target: Target
    metric: MetricChoice
    config: AnalysisConfig | None
    """With its budget; None if the caller named neither."""
    plan: Plan | None
    calibrations: tuple[PathLike, ...]
    plan_file: PathLike | None = None

    def config_for(self, metric: Metric) -> AnalysisConfig:
        return self.config or AnalysisConfig(max_accuracy_drop_percent=metric.default_budget)

    def budget_for(self, metric: Metric) -> float:
        """A size alone is a request for the most accurate model that fits."""
        by_size = self.settings.max_size and not self.config
        return math.inf if by_size else self.config_for(metric).max_accuracy_drop_percent


def request_of(
    options: Mapping[str, Any],
    metric: MetricChoice = "error",
    config: AnalysisConfig | str | None = None,
    max_drop: float | None = None,
    calibration: Paths = None,
    plan: Plan | PathLike | None = None,
) -> Request:
    """Options that are None were not given. Those that are not settings are about reading the data."""
    check_metric(metric)
    config = _config(config, max_drop)
    files = _paths(calibration)
    plan_file = plan if isinstance(plan, str | os.PathLike) else None
    plan = plan if plan is None or isinstance(plan, Plan) else Plan.load(*_paths(plan))
    given: dict[str, Any] = {"seed": seen[0].seed} if (seen := origins(files)) else {}
    given |= plan.settings if plan else {}
    given |= {name: value for name, value in options.items() if value is not None}
    names = [field.name for field in fields(Settings)]
    if unknown := set(given).difference(names, (field.name for field in fields(Reading))):
        raise InputError(f"There is no option {min(unknown)!r}. See the API page for those that exist.")
    chosen: dict[str, Any] = {name: given.pop(name) for name in names if name in given}
    for name, parse in (("max_size", parse_size), ("runtime", parse_runtime)):
        if name in chosen:
            chosen[name] = parse(chosen[name])
    keep_float = tuple(map(str, _listed(chosen.pop("keep_float", None))))
    settings = Settings(**chosen, keep_float=keep_float)
    return Request(settings, Reading(**given), target_of(settings), metric, config, plan, files, plan_file)


def _listed(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def _paths(value: Paths) -> tuple[PathLike, ...]:
    paths = _listed(value)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"{value!r} is not a path, or a list of paths.")
    return paths


def _config(config: AnalysisConfig | str | None, max_drop: float | None) -> AnalysisConfig | None:
    """The config with its budget, or None if the caller named neither."""
    if max_drop is not None:
        check_number("The largest drop", max_drop)
    if isinstance(config, str):
        if config not in PRESETS:
            raise InputError(f"There is no preset {config!r}. Use one of: {', '.join(PRESETS)}.")
        config = PRESETS[config]()
    if not isinstance(config, AnalysisConfig | None):
        raise InputError(f"The config is {config!r}. Give a bitwright.AnalysisConfig or a preset's name.")
    if max_drop is None:
        return config
    return replace(config or AnalysisConfig(), max_accuracy_drop_percent=float(max_drop))
