"""Turns a caller's arguments into one checked request."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from bitwright.backends.measured import names_a_class, read_costs
from bitwright.calibration.archive import origins
from bitwright.metrics import Goal, MetricChoice, MetricSet
from bitwright.metrics.choice import is_built_in
from bitwright.recipes.plan import Plan
from bitwright.recipes.targets import Target, target_of
from bitwright.records import AnalysisConfig, DataOptions, Settings, check_number, parse_runtime, parse_size
from bitwright.support.errors import InputError
from bitwright.support.files import PathLike

Paths = PathLike | Iterable[PathLike] | None
"""A path, several, or none."""

_Unchecked = dict[str, Any]
"""Options as a caller or a plan file gave them. The record that takes each one checks it."""

PRESETS = {"conservative": AnalysisConfig.conservative, "aggressive": AnalysisConfig.aggressive}

# Leads the metric of a plan that was scored by the user's function. A plan only names the function, since a
# file that is read must not run code.
_FUNCTION = "function "
# The data options that change what a metric measures.
_METRICS_DATA_OPTIONS = ("pooling", "blank", "box_format", "language")
_PARSERS = {"max_size": parse_size, "max_memory": parse_size, "runtime": parse_runtime}


@dataclass(frozen=True, eq=False)
class Request:
    """All that the caller asked for, apart from the model and the data."""

    settings: Settings
    data_options: DataOptions
    target: Target
    metric: Goal
    config: AnalysisConfig | None
    """With its budget. It is None if the caller named neither a config nor a budget."""
    plan: Plan | None
    """The plan to replay, in place of a search."""
    calibrations: tuple[PathLike, ...]
    """Saved statistics to reuse."""
    plan_file: PathLike | None = None
    """Where the plan was read from, if it was."""
    cache: PathLike | None = None
    costs_file: object = None
    """The option `tune_for`, if it names a file."""

    def config_for(self, metrics: MetricSet) -> AnalysisConfig:
        """The guard rails, with the leading metric's budget, or with its default if there is no limit."""
        budget = metrics.budget if math.isfinite(metrics.budget) else metrics.default_budget
        return replace(self.config or AnalysisConfig(), max_accuracy_drop_percent=budget)

    def checks_for_replay(self, metrics: MetricSet) -> dict[str, object]:
        """The options that a plan keeps, so that its replay is checked alike. None is an unset one."""
        budget: float | None = metrics.budget
        if len(metrics.metric_names) > 1:  # where no budget was given, each metric keeps its own default
            budget = self.metric.budget
        if budget == math.inf:
            budget = None
        options: dict[str, object] = {
            "metric": ",".join(metrics.metric_names) or f"{_FUNCTION}{metrics.name}",
            "max_drop": budget,
            "max_error": self.metric.max_error,
            "max_size": self.settings.max_size,
            "strict": self.settings.strict or None,
        }
        for name in _METRICS_DATA_OPTIONS:
            options[name] = getattr(self.data_options, name)
        return options


def request_of(
    options: Mapping[str, object],
    metric: MetricChoice = "error",
    config: AnalysisConfig | str | None = None,
    max_drop: float | None = None,
    calibration: Paths = None,
    plan: Plan | PathLike | None = None,
    evaluate: MetricChoice | None = None,
) -> Request:
    """Check a job's arguments, and fill in from its plan and its calibrations what the caller left unset.

    Args:
        options: Any of `Keywords`. One that is None was not given.
        metric: As for `quantize`, like the rest.
        config: The guard rails, or a preset's name.
        max_drop: The budget, in percent.
        calibration: Files of saved statistics.
        plan: A plan to replay, or its file.
        evaluate: The user's own score.

    Raises:
        InputError: If a value is not valid, or the plan or a calibration cannot be read.
    """
    has_config = config is not None
    goal = Goal(metric, evaluate)
    config = _config_with_budget(config, max_drop)
    calibrations = _paths(calibration)
    plan_file = plan if isinstance(plan, str | os.PathLike) else None
    if not isinstance(plan, Plan | None):
        plan = Plan.load(*_paths(plan))

    given = _inherited_options(calibrations, plan)
    goal, planned_budget = _as_planned(goal, given.pop("metric", None), given.pop("max_drop", None))
    config = config or _config_with_budget(None, planned_budget)
    given |= {name: value for name, value in options.items() if value is not None}

    max_error = given.pop("max_error", None)
    cache = next(iter(_paths(given.pop("cache", None))), None)
    costs_file = None if names_a_class(given.get("tune_for")) else given["tune_for"]
    settings, target = _take_settings(given, has_config)
    goal = replace(goal, budget=_budget(config, settings), max_error=max_error)
    data_options = DataOptions.of(**given)
    return Request(
        settings, data_options, target, goal, config, plan, calibrations, plan_file, cache, costs_file
    )


def _inherited_options(calibrations: Sequence[PathLike], plan: Plan | None) -> _Unchecked:
    options: _Unchecked = {}
    saved = origins(calibrations)
    if saved:
        options["seed"] = saved[0].seed
    if plan:
        options |= plan.settings
    return options


def _take_settings(options: _Unchecked, has_config: bool) -> tuple[Settings, Target]:
    """Remove the settings from the options, which leaves those about reading the data."""
    chosen: _Unchecked = {}
    for field in fields(Settings):
        if field.name in options:
            chosen[field.name] = options.pop(field.name)
    for name, parse in _PARSERS.items():
        if name in chosen:
            chosen[name] = parse(chosen[name])
    chosen["keep_float"] = tuple(map(str, _as_tuple(chosen.get("keep_float"))))
    chosen["shape"] = _shapes(chosen.get("shape"))
    chosen["configured"] = has_config
    chosen["timed_costs"] = ()
    if not names_a_class(chosen.get("tune_for")):
        timed = read_costs(str(chosen["tune_for"]))
        chosen["tune_for"] = timed.name
        chosen["timed_costs"] = tuple(timed.nanoseconds.items())
    settings = Settings(**chosen)

    target = target_of(settings)
    processor = target.backend.cost_model(settings.tune_for)
    max_memory = settings.max_memory or target.most_memory
    return replace(settings, tune_for=processor.name, max_memory=max_memory), target


def _shapes(given: object) -> tuple[str, ...]:
    """Spell shapes as the flag does. They may come as its texts, as lengths, or as lengths by input."""
    if isinstance(given, Mapping):
        return tuple(f"{name}={'x'.join(map(str, _as_tuple(lengths)))}" for name, lengths in given.items())
    items = _as_tuple(given)
    if all(isinstance(item, str) for item in items):
        return tuple(map(str, items))
    return ("x".join(map(str, items)),)


def _budget(config: AnalysisConfig | None, settings: Settings) -> float | None:
    """None stands for the metric's own default."""
    if config:
        return config.max_accuracy_drop_percent
    if settings.max_size:  # a size alone is a request for the most accurate model that fits
        return math.inf
    return None


def _as_planned(goal: Goal, metric: object, budget: float | None) -> tuple[Goal, float | None]:
    """Give the goal the plan's metric unless it has one, and keep the plan's budget if the metrics agree."""
    if metric in (None, "auto"):
        return goal, budget
    if not isinstance(metric, str) or not (metric.startswith(_FUNCTION) or is_built_in(metric)):
        raise InputError(
            f"The plan's metric is {metric!r}, which is not built in. Name a function by a flag."
        )
    is_function = metric.startswith(_FUNCTION)

    if goal.metric == "auto" and goal.evaluate is None:
        if is_function:
            raise InputError(
                f"The plan was scored by your {metric}, and a plan never runs code. Give the function again, "
                "with --metric or --evaluate, or name another metric."
            )
        return replace(goal, metric=metric, why="The plan names it."), budget

    if is_function and not is_built_in(goal.metric):
        return goal, budget
    if not is_function and goal.metric in (metric, *metric.split(",")):
        return goal, budget
    return goal, None


def _as_tuple(value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return tuple(value)
    return (value,)


def _paths(value: Paths) -> tuple[PathLike, ...]:
    paths = []
    for path in _as_tuple(value):
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"{value!r} is not a path, or a list of paths.")
        paths.append(path)
    return tuple(paths)


def _config_with_budget(config: AnalysisConfig | str | None, max_drop: float | None) -> AnalysisConfig | None:
    """None means that the caller named neither."""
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
