"""What a result is expected to lose, and what that was checked on: the sentences that every page shares."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitwright.records.wording.terms import lost
from bitwright.records.wording.units import percent

Data = Mapping[str, Any]
_NAMED = 3


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def criteria(report: Data) -> list[Data]:
    """Older reports had one, and did not list it."""
    lead = {"metric": report["metric"]["name"], "outputs": [], "budget": report["budget"]}
    return list(report["accuracy"].get("judges") or [report["accuracy"] | lead])


def _drop(criterion: Data, name_outputs: bool, unlimited: str) -> str:
    upper = criterion["upper_bound"]
    bound = "no bound" if upper is None else f"90% upper bound {percent(upper)}"
    if criterion.get("carried_over"):
        bound = f"estimated from the held-out drop; {bound}"
    where = f", in {some(criterion['outputs'])}" if name_outputs else ""
    limit = unlimited if criterion["budget"] is None else f"; budget {criterion['budget']:g}%"
    return f"{lost(criterion['metric'], criterion['drop'])}{where} ({bound}){limit}"


def _outputs_differ(report: Data) -> bool:
    return len({tuple(criterion["outputs"]) for criterion in criteria(report)}) > 1


def drops(report: Data, unlimited: str = "; no budget") -> list[str]:
    """A line for each metric. `unlimited` ends that of one without a budget."""
    return [_drop(criterion, _outputs_differ(report), unlimited) for criterion in criteria(report)]


def _extent(inputs: Data) -> str:
    facts = []
    if lengths := inputs["lengths"]:
        span = " to ".join(f"{length:,}" for length in dict.fromkeys(lengths))
        facts.append(f"{span} {inputs['unit']}")
    if inputs["vocabulary"] is not None:
        facts.append(f"{100 * inputs['vocabulary']:.2g}% of the vocabulary".replace("1e+02", "100"))
    if inputs["batch_size"] > 1:
        facts.append(f"up to {inputs['batch_size']:,} at a time")
    return f" ({', '.join(facts)})" if facts else ""


def _nearest_its_budget(metric_set: Sequence[Data]) -> Data:
    return max(
        metric_set,
        key=lambda criterion: (
            (criterion["upper_bound"] or criterion["drop"] or 0) / (criterion["budget"] or 1)
        ),
    )


def checked_on(report: Data) -> list[str]:
    """A line for each set of inputs, and for what else is known of other inputs."""
    coverage = report.get("coverage")
    if coverage is None:  # an older report
        return [f"{report['accuracy']['samples']:,} held-out samples"]
    own, *stress = coverage["inputs"]
    lines = [f"{own['samples']:,} held-out samples{_extent(own)}"]
    for inputs in stress:
        drop = _drop(_nearest_its_budget(inputs["judges"]), _outputs_differ(report), "")
        lines.append(f"{inputs['name']}, {inputs['samples']:,} stress samples{_extent(inputs)}: {drop}")
    if coverage["any_batch"]:
        lines.append("A sample's result does not depend on the others in its batch.")
    if coverage["empty_inputs"]:
        lines.append(f"It takes {' and '.join(coverage['empty_inputs'])}, as the float model does.")
    if not report["settings"]["stress"]:
        lines.append("It was made without stress samples (--no-stress): use it only on inputs like these.")
    elif not report["metric"]["readings"]:
        lines.append("Your function scores only your own samples, so no others were checked.")
    return lines


def limit_note(report: Data) -> str | None:
    """Which check kept the result from being smaller."""
    if not report["front"] or report["budget"] is None or "limited_by" not in report["accuracy"]:
        return None
    limit = report["accuracy"]["limited_by"]
    if limit is None:
        return "No check is near its budget: --prefer, the guard rails or the narrowest widths set the size."
    note = f"The size is limited by the {limit['metric']} check on {limit['inputs']}."
    if limit["is_stress"]:
        note += " If all of your inputs are like the samples, --no-stress gives a smaller file."
    elif report["metric"]["name"] == "embedding" and limit["metric"] == "search":
        note += " If you only compare pairs, --metric similarity gives a smaller file."
    return note


def warnings_of(report: Data) -> list[str]:
    return list(filter(None, [bound_warning(report), *report["warnings"]]))


def bound_warning(report: Data) -> str | None:
    accuracy = report["accuracy"]
    if accuracy["bound_within_budget"]:
        return None
    if any(criterion["upper_bound"] is None for criterion in criteria(report)):
        return (
            "The estimate keeps the budget, but too few samples were held out and scored to bound it. That "
            "takes 8 (32 in all) that differ, from at least 4 queries or batches; a few hundred are better."
        )
    if needed := accuracy["samples_needed"]:
        more = f"About {needed:,} held-out samples ({4 * needed:,} in all) would settle it."
    elif way := accuracy.get("settled_by"):
        count = f"About {way['samples']:,} held-out samples ({4 * way['samples']:,} in all)"
        more = f"{count} would settle it, but only --effort {way['effort']} scores so many."
    elif stress := accuracy.get("unconfirmed_on"):
        more = f"That is on {some(stress)}: more data and a higher --effort give more stress samples."
    else:
        more = "No effort scores enough samples to settle it."
    return f"The estimate keeps the budget, but its upper bound does not. {more}"
