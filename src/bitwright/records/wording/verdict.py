"""What a result is expected to lose, and what that was checked on: the sentences that every page shares."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitwright.records.score import LEAST_FOR_BOUND
from bitwright.records.wording.terms import lost
from bitwright.records.wording.units import percent

Stored = Mapping[str, Any]
"""A report or a part of one, as its JSON holds it. An earlier release's lacks some of today's keys."""

_MOST_NAMES = 3  # that a sentence lists
_SAMPLES_PER_HELD_OUT = 4  # a quarter of the data is held out
_PREFER_SIZE = "--prefer size allows that."
_STOPS = {
    "smallest": "no plan on offer is clearly smaller, for this --prefer and within the guard rails.",
    "float": f"a smaller plan would be heavier or slower than the float model. {_PREFER_SIZE}",
    "memory": "a smaller plan would pass the limit on memory.",
    "config": "the config ranks plans by its efficiency. Without one, the whole budget is put to use.",
    "bound": "so few samples leave the upper bound far above the drop. More data gives a smaller file.",
    "cliff": "the smaller plans that were tried broke it. --effort thorough tries more in between.",
    "effort": "the search ran out of trials. --effort thorough goes on for longer.",
}


def some(names: Sequence[str]) -> str:
    """List the first few names, and count the rest."""
    first = ", ".join(names[:_MOST_NAMES])
    if len(names) <= _MOST_NAMES:
        return first
    return f"{first} and {len(names) - _MOST_NAMES} more"


def criteria(report: Stored) -> list[Stored]:
    """List a report's or a comparison's criteria, each with its figures, the leading one first."""
    accuracy = report["accuracy"]
    listed: list[Stored] | None = accuracy.get("judges")
    if listed:
        return listed
    # Older reports had one, and did not list it.
    return [{**accuracy, "metric": report["metric"]["name"], "outputs": [], "budget": report["budget"]}]


def drops(report: Stored, unlimited: str = "; no budget") -> list[str]:
    """Write a line for each criterion: what it lost, the bound and the budget.

    Args:
        report: A report or a comparison.
        unlimited: Ends the line of a criterion that has no budget.
    """
    name_outputs = _outputs_differ(report)
    return [_drop(criterion, name_outputs, unlimited) for criterion in criteria(report)]


def _outputs_differ(report: Stored) -> bool:
    return len({tuple(criterion["outputs"]) for criterion in criteria(report)}) > 1


def _drop(criterion: Stored, name_outputs: bool, unlimited: str) -> str:
    line = lost(criterion["metric"], criterion["drop"])
    if name_outputs:
        line += f", in {some(criterion['outputs'])}"
    upper = criterion["upper_bound"]
    bound = "no bound" if upper is None else f"90% upper bound {percent(upper)}"
    if criterion.get("carried_over"):
        bound = f"estimated from the held-out drop; {bound}"
    budget = unlimited if criterion["budget"] is None else f"; budget {criterion['budget']:g}%"
    return f"{line} ({bound}){budget}"


def checked_on(report: Stored) -> list[str]:
    """Write a line for each set of inputs, and for what else is known of other inputs."""
    coverage = report.get("coverage")
    if coverage is None:  # an older report
        return [f"{report['accuracy']['samples']:,} held-out samples"]
    held_out, *stress = coverage["inputs"]
    lines = [f"{held_out['samples']:,} held-out samples{_extent(held_out)}"]
    for inputs in stress:
        tightest = max(inputs["judges"], key=_share_of_budget)
        drop = _drop(tightest, _outputs_differ(report), "")
        lines.append(f"{inputs['name']}, {inputs['samples']:,} stress samples{_extent(inputs)}: {drop}")
    if coverage["any_batch"]:
        lines.append("A sample's result does not depend on the others in its batch.")
    if coverage["empty_inputs"]:
        lines.append(f"It takes {' and '.join(coverage['empty_inputs'])}, as the float model does.")
    is_user_function = not report["metric"]["readings"]
    if not report["settings"]["stress"]:
        lines.append("It was made without stress samples (--no-stress): use it only on inputs like these.")
    elif is_user_function:
        lines.append("Your function scores only your own samples, so no others were checked.")
    return lines


def _extent(inputs: Stored) -> str:
    facts = []
    if inputs["lengths"]:
        span = " to ".join(f"{length:,}" for length in dict.fromkeys(inputs["lengths"]))
        facts.append(f"{span} {inputs['unit']}")
    if inputs["vocabulary"] is not None:
        share = f"{100 * inputs['vocabulary']:.2g}".replace("1e+02", "100")
        facts.append(f"{share}% of the vocabulary")
    if inputs["batch_size"] > 1:
        facts.append(f"up to {inputs['batch_size']:,} at a time")
    return f" ({', '.join(facts)})" if facts else ""


def _share_of_budget(criterion: Stored) -> float:
    most_lost: float = criterion["upper_bound"] or criterion["drop"] or 0
    budget: float = criterion["budget"] or 1
    return most_lost / budget


def unspent_note(report: Stored) -> str | None:
    """Say what stopped the search, if it left nearly all of the budget unspent."""
    cause = report["accuracy"].get("stopped_by")
    return None if cause is None else f"Over nine tenths of the budget are unspent: {_STOPS[cause]}"


def limit_note(report: Stored) -> str | None:
    """Say which check kept the result from being smaller, if it was searched for under a budget."""
    if not report["front"] or report["budget"] is None or "limited_by" not in report["accuracy"]:
        return None
    if report["accuracy"].get("stopped_by"):  # `unspent_note` says it
        return None
    if report["accuracy"].get("held_to_float"):
        return f"A smaller plan would be heavier or slower than the float model. {_PREFER_SIZE}"
    limit = report["accuracy"]["limited_by"]
    if limit is None:
        return "No check is near its budget: --prefer, the guard rails or the narrowest widths set the size."
    note = f"The size is limited by the {limit['metric']} check on {limit['inputs']}."
    if limit["is_stress"]:
        note += " If all of your inputs are like the samples, --no-stress gives a smaller file."
    elif report["metric"]["name"] == "embedding" and limit["metric"] == "search":
        note += " If you only compare pairs, --metric similarity gives a smaller file."
    return note


def warnings_of(report: Stored) -> list[str]:
    """List a report's warnings, after the one about its bound if that applies."""
    return list(filter(None, [bound_warning(report), *report["warnings"]]))


def bound_warning(report: Stored) -> str | None:
    """Say so if the result is not confirmed, and what would confirm it."""
    accuracy = report["accuracy"]
    if accuracy["bound_within_budget"]:
        return None
    if any(criterion["upper_bound"] is None for criterion in criteria(report)):
        too_few = "The estimate keeps the budget, but too few samples were held out and scored to bound it."
        if accuracy["samples"] < LEAST_FOR_BOUND <= report["data"]["samples"] // _SAMPLES_PER_HELD_OUT:
            return f"{too_few} The data has enough, and a higher --effort scores more of it."
        return (
            f"{too_few} That takes {LEAST_FOR_BOUND} ({_SAMPLES_PER_HELD_OUT * LEAST_FOR_BOUND} in all) that "
            "differ, from at least 4 queries or batches; a few hundred are better."
        )
    return f"The estimate keeps the budget, but its upper bound does not. {_way_to_confirm(accuracy)}"


def _way_to_confirm(accuracy: Stored) -> str:
    if accuracy["samples_needed"]:
        return f"{_about(accuracy['samples_needed'])} would settle it."
    settled_by = accuracy.get("settled_by")
    if settled_by:
        samples = _about(settled_by["samples"])
        return f"{samples} would settle it, but only --effort {settled_by['effort']} scores so many."
    stress = accuracy.get("unconfirmed_on")
    if stress:
        return f"That is on {some(stress)}: more data and a higher --effort give more stress samples."
    return "No effort scores enough samples to settle it."


def _about(held_out: int) -> str:
    return f"About {held_out:,} held-out samples ({_SAMPLES_PER_HELD_OUT * held_out:,} in all)"
