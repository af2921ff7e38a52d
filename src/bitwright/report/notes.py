"""The sentences that the summaries and the HTML page share.

They read with `get` the keys that a report stored by an earlier release may lack.
"""

from bitwright.backends.cost_model import PROCESSORS, TIMED
from bitwright.records.wording.terms import scores
from bitwright.records.wording.units import duration
from bitwright.report.text import Line, listed
from bitwright.report.types import Accuracy, Comparison, Report, Setup, Timing

NOT_TIMED = "not measured: time it on the device that will run it"

# The least speed-up of the exact rewrites that is mentioned. Set by hand, past what a noisy clock shows.
_NOTABLE_SPEED_UP = 1.03
# Under this speed-up, a processor without dot-product instructions is named as the cause. Set by hand.
_MODEST_SPEED_UP = 1.5
_NATIVE_CLASSES = [processor.name for processor in PROCESSORS if processor.name != "wasm"]
_ON_PHONES = ("arm", "npu")  # the classes of processor whose users meet the .ort format


def open_task_note(report: Setup | Comparison) -> str | None:
    """Say so if the model fits several tasks, and how to pick one."""
    names = report["metric"].get("readings", ())
    if len(names) < 2:
        return None
    flags = " or ".join(f"--metric {name}" for name in names)
    return f"Each of these metrics is checked. To keep only one, give {flags}."


def metric_lines(report: Setup | Comparison) -> list[Line]:
    """The metric with its reason, and what was assumed of the data."""
    metric = report["metric"]
    assumed = [f"{what}: {value}" for what, value in report.get("assumed", {}).items()]
    return [
        ("Metric", f"{metric['name']}: {metric['why']}"),
        ("", open_task_note(report)),
        *listed("Assumed", assumed),
    ]


def score_lines(accuracy: Accuracy) -> list[Line]:
    """The metric's further figures."""
    return listed("Scores", [f"{label}: {value}" for label, value in scores(accuracy["details"], brief=True)])


def what_was_timed(timing: Timing) -> str | None:
    """Name the run that was timed, unless it is one plain call."""
    steps = timing.get("steps")
    if steps and timing.get("tokens_per_second"):
        return f"one prompt, and one step counted {steps} times"
    if steps:
        return f"one encoding and {steps} decoding steps"
    if timing["decoding"]:
        return "one decoding step"
    return None


def speed_up(before: float | None, after: float | None, timing: Timing) -> str:
    """Such as "21 ms -> 10 ms, 2.10x as fast (measured, 1 thread)"."""
    if timing["faster"] is None:
        return NOT_TIMED
    times = f"{duration(before)} -> {duration(after)}"
    threads = "1 thread" if timing["threads"] == 1 else f"{timing['threads']} threads"
    conditions = filter(None, ["measured", what_was_timed(timing), threads])
    return f"{times}, {timing['faster']:.2f}x as fast ({', '.join(conditions)})"


def token_rates_note(report: Report) -> str | None:
    """Say how fast a chat model reads and writes."""
    rates = report["speed"].get("tokens_per_second")
    if not rates:
        return None
    reading = f"{rates['float_reading']:,.0f} -> {rates['reading']:,.0f}"
    writing = f"{rates['float_writing']:,.1f} -> {rates['writing']:,.1f}"
    return f"Tokens a second: reading {reading}; writing {writing}."


def processor_note(report: Report) -> str | None:
    """Say so if this processor is why the result is not faster."""
    speed = report["speed"]
    is_modest = speed["faster"] is not None and speed["faster"] < _MODEST_SPEED_UP
    if is_modest and speed["processor"]["dot_product"] is False:
        return "This processor lacks int8 dot-product instructions (VNNI), which limits the speed-up."
    return None


def cost_model_note(report: Report) -> str | None:
    """Say that the kernels were chosen by a class of processor, where `tune` could have timed them."""
    cost_model = report.get("cost_model")
    if not cost_model or cost_model["source"] == TIMED or cost_model["class"] not in _NATIVE_CLASSES:
        return None
    return (
        f"Kernels were chosen for the class {cost_model['class']}, which is a guess at your processor. "
        "`bitwright tune` times it."
    )


def rewrite_note(report: Report) -> str | None:
    """Say how much of the speed-up takes no quantizing."""
    speed = report["speed"]
    rewritten_seconds = speed.get("rewritten_seconds")
    if not rewritten_seconds or not speed["float_seconds"]:
        return None
    gain = speed["float_seconds"] / rewritten_seconds
    if gain < _NOTABLE_SPEED_UP:
        return None
    return f"Exact rewrites alone make the float model {gain:.2f}x as fast."


def memory_note(report: Report) -> str | None:
    """Say so if the result depends on the runtime's folding."""
    if not report["loading"]["unpacks"]:
        return None
    note = "Narrow weights unpack at load, so keep the runtime's graph optimization on."
    if report.get("cost_model", {}).get("class") in _ON_PHONES:
        note += " Ship this file: converting it to .ort would store them unpacked."
    return note
