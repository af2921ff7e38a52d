"""What each hand-set rule of the probes and of the search earns: the default job again, with it switched off.

A cell says how many times smaller the verified result is, and in how many trials the search found it; or
"same", if the candidates are those of the first row. Calibration is done once.
"""

import math
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from common import Options, make_parser, parse, print_table
from suite.references import REFERENCES, build_reference

from bitwright import tuning
from bitwright.jobs import steps
from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import Request, request_of
from bitwright.jobs.surveying import survey
from bitwright.recipes.costs import Costs


@dataclass(frozen=True)
class Rule:
    """The values of `bitwright.tuning` that switch a rule off, and whether the probes must then run again."""

    off: Mapping[str, object]
    is_of_probes: bool = False


WITH_ALL = "nothing"
RULES = {
    "the first aim's usual bound": Rule({"USUAL_BOUND": tuning.WIDEST_BOUND}),
    "the line through two trials": Rule({"FARTHEST_LINE": 0}),
    "trust in a wide bound": Rule({"WIDE_TRUST": 1}),
    "pooled forecasts": Rule({"POOLED_LOSSES": 1.000001}),
    "scaling activations by the 8-bit trial": Rule(
        {"LEAST_ACTIVATION_FACTOR": 1, "MOST_ACTIVATION_FACTOR": 1}
    ),
    "the mark-up on 2 and 3 bits": Rule({"NARROW_OVERLOAD": {}}, is_of_probes=True),
    "probing every kernel where one clips": Rule({"CLIPPING_RATIO": math.inf}, is_of_probes=True),
    "following large layers to the end": Rule({"LARGE_LAYER_SHARE": math.inf}, is_of_probes=True),
}


@contextmanager
def switched_off(rule: Rule) -> Iterator[None]:
    usual = {name: getattr(tuning, name) for name in rule.off}
    vars(tuning).update(rule.off)
    try:
        yield
    finally:
        vars(tuning).update(usual)


def probe_anew(ready: steps.Ready, name: str, request: Request) -> Costs | None:
    """The cache's keys know nothing of the constants, so each rule's probes get a key of their own."""
    caches = replace(ready.survey.caches, scores=ready.survey.caches.scores.given(name))
    return steps.measure(replace(ready, survey=replace(ready.survey, caches=caches)), request)


def measure(case: str, options: Options, folder: Path) -> dict[str, str]:
    """Give each rule's cell. A cache spares the trials that an earlier row has run."""
    source = build_reference(case, options.data, options.work)
    request = request_of({"cache": folder / "cache"}, "auto")
    cells = {}
    with open_inputs(source / "model.onnx", source / "calib.npz", request, None) as inputs:
        ready = steps.calibrate_and_smooth(survey(inputs.prepared, inputs.split, request), request)
        held_out = steps.hold_out(ready, request)
        usual_costs = steps.measure(ready, request)
        usual_plans = None
        for name, rule in {WITH_ALL: Rule({}), **RULES}.items():
            with switched_off(rule):
                costs = probe_anew(ready, name, request) if rule.is_of_probes else usual_costs
                shortlist = steps.search(ready, costs, held_out, request)
            plans = [candidate.choices for candidate in shortlist.candidates]
            if plans == usual_plans:
                cells[name] = "same"
            else:
                usual_plans = usual_plans or plans
                chosen = steps.verify(ready, shortlist, held_out, request).chosen
                smaller = inputs.prepared.model.nbytes / chosen.nbytes
                cells[name] = f"{smaller:.2f} in {len(shortlist.estimates.trials)}"
            print(f"{case} without {name}: {cells[name]}", file=sys.stderr, flush=True)
    shutil.rmtree(folder / "cache")
    return cells


def main() -> None:
    options = parse(make_parser(__doc__, REFERENCES), "rules")
    columns = [options.results.keep(case, partial(measure, case, options)) for case in options.cases]
    rows = [[name, *(column[name] for column in columns)] for name in (WITH_ALL, *RULES)]
    print_table(("without", *options.cases), rows)


if __name__ == "__main__":
    main()
