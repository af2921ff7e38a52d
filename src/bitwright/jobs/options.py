"""Turns a caller's arguments into one checked request."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from bitwright.calibration.archive import origins
from bitwright.metrics import Goal, MetricChoice, MetricSet
from bitwright.metrics.choice import is_built_in
from bitwright.recipes.plan import Plan
from bitwright.recipes.targets import Target, target_of
from bitwright.records import AnalysisConfig, DataOptions, Settings, check_number, parse_runtime, parse_size
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike

Paths = PathLike | Iterable[PathLike] | None
_FUNCTION = "function "  # a plan only names the user's function, since a file that is read must not run code
PRESETS = {"conservative": AnalysisConfig.conservative, "aggressive": AnalysisConfig.aggressive}


@dataclass(frozen=True, eq=False)
class Request:
    settings: Settings
    data_options: DataOptions
    target: Target
    metric: Goal
    config: AnalysisConfig | None
    """With its budget; None if the caller named neither."""
    plan: Plan | None
    calibrations: tuple[PathLike, ...]
    plan_file: PathLike | None = None
    cache: PathLike | None = None

    def config_for(self, metric: MetricSet) -> AnalysisConfig:
        budget = metric.budget if math.isfinite(metric.budget) else metric.default_budget
        return replace(self.config or AnalysisConfig(), max_accuracy_drop_percent=budget)

    def judged(self, metric: MetricSet) -> dict[str, Any]:
        """What a plan keeps, so that a replay is judged alike. Open readings each have their own default."""
        budget = self.metric.budget if len(metric.metric_names) > 1 else metric.budget
        return {
            "metric": ",".join(metric.metric_names) or f"{_FUNCTION}{metric.name}",
            "max_drop": None if budget == math.inf else budget,
            "max_error": self.metric.max_error,
            "max_size": self.settings.max_size,
            "strict": self.settings.strict or None,
        } | {
            name: getattr(self.data_options, name) for name in ("pooling", "blank", "box_format", "language")
        }


def request_of(
    options: Mapping[str, Any],
    metric: MetricChoice = "error",
    config: AnalysisConfig | str | None = None,
    max_drop: float | None = None,
    calibration: Paths = None,
    plan: Plan | PathLike | None = None,
) -> Request:
    """Options that are None were not given. Those that are not settings are about reading the data."""
    configured = config is not None
    goal, config = Goal(metric, options.get("evaluate")), _config(config, max_drop)
    files = _paths(calibration)
    plan_file = plan if isinstance(plan, str | os.PathLike) else None
    plan = plan if plan is None or isinstance(plan, Plan) else Plan.load(*_paths(plan))
    given: dict[str, Any] = {"seed": seen[0].seed} if (seen := origins(files)) else {}
    given |= plan.settings if plan else {}
    goal, planned = _as_planned(goal, given.pop("metric", None), given.pop("max_drop", None))
    config = config or _config(None, planned)
    given |= {name: value for name, value in options.items() if value is not None and name != "evaluate"}
    max_error, caches = given.pop("max_error", None), _paths(given.pop("cache", None))
    names = [field.name for field in fields(Settings) if field.name != "configured"]
    if unknown := set(given).difference(names, (field.name for field in fields(DataOptions))):
        raise InputError(f"There is no option {min(unknown)!r}. See the API page for those that exist.")
    chosen: dict[str, Any] = {name: given.pop(name) for name in names if name in given}
    for name, parse in (("max_size", parse_size), ("max_memory", parse_size), ("runtime", parse_runtime)):
        if name in chosen:
            chosen[name] = parse(chosen[name])
    keep_float = tuple(map(str, _listed(chosen.pop("keep_float", None))))
    settings = Settings(**chosen, keep_float=keep_float, configured=configured)
    target = target_of(settings)
    processor = target.backend.cost_model(settings.tune_for).name
    settings = replace(settings, tune_for=processor, max_memory=settings.max_memory or target.most_memory)
    # A size alone is a request for the most accurate model that fits.
    budget = config.max_accuracy_drop_percent if config else math.inf if settings.max_size else None
    goal = replace(goal, budget=budget, max_error=max_error)
    return Request(settings, DataOptions(**given), target, goal, config, plan, files, plan_file, *caches[:1])


def _as_planned(goal: Goal, metric: Any, budget: Any) -> tuple[Goal, Any]:
    """The goal, with the plan's metric unless it names one; and the plan's budget, if the metrics agree."""
    function = isinstance(metric, str) and metric.startswith(_FUNCTION)
    if metric in (None, "auto"):
        return goal, budget
    if not (function or is_built_in(metric)):
        raise InputError(
            f"The plan's metric is {metric!r}, which is not built in. Name a function by a flag."
        )
    if goal.metric != "auto" or goal.evaluate is not None:
        same = not is_built_in(goal.metric) if function else goal.metric in (metric, *metric.split(","))
        return goal, budget if same else None
    if function:
        raise InputError(
            f"The plan was judged by your {metric}, and a plan never runs code. Give the function again, "
            "with --metric or --evaluate, or name another metric."
        )
    return replace(goal, metric=metric, why="The plan names it."), budget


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
