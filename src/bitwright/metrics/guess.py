"""Tells a model's task from its config, its graph and its names, and only then from its outputs' values.

Where these fit several tasks, the metrics of all of them are named.
"""

from collections.abc import Callable, Mapping

from bitwright.data.roles import PAIR_SCORE, is_cache
from bitwright.metrics.detection.box_layouts import find_layout, pooled_boxes
from bitwright.metrics.evidence import EMBEDDING_WORDS, SPAN_WORDS, Evidence, mentions
from bitwright.metrics.guess_output import Guess, guess_output, is_lone_number
from bitwright.metrics.signals.residual import find_copies

_WIDER_THAN_HIDDEN = 8192  # an output that is wider scores a vocabulary. By hand
_SURE_BOX = 0.25  # the score that some box must pass, if the layout has unexplained columns. By hand
_LEAST_PIXELS = 8  # that some coordinate must pass, if nothing else says that there are boxes. By hand

Recognize = Callable[[Evidence], str | None]
"""Says in a sentence why a model has a certain task, or gives None if it does not."""


def guess_task(evidence: Evidence, recognizers: Mapping[str, Recognize]) -> Guess:
    """Name the metrics of every task that the model may have.

    Args:
        evidence: A few runs of the float model.
        recognizers: By the name of a metric, the test by which it knows its own kind of model.

    Returns:
        The metrics of the main task, and `residual` too where an output is close to an input.
    """
    task = _main_task(evidence, recognizers)
    for copy in find_copies(evidence):
        guess = guess_output(evidence, copy.output)
        if guess is None or "error" in guess.metric_names or "audio" in guess.metric_names:
            why = f"{copy.output!r} is close to the input {copy.input!r}, so their difference may be read."
            return Guess((*task.metric_names, "residual"), f"{task.why} {why}")
    return task


def _main_task(evidence: Evidence, recognizers: Mapping[str, Recognize]) -> Guess:
    for name in ("sentence_embedding", PAIR_SCORE):  # any logits beside such an output only feed it
        if name in evidence.floats:
            guess = guess_output(evidence, name)
            if guess:
                return guess
    for metric_name, recognize in recognizers.items():
        why = recognize(evidence)
        if why:
            return Guess((metric_name,), why)
    for rule in (_language_model, _detector, _answer_spans, _by_outputs):
        guess = rule(evidence)
        if guess:
            return guess
    return Guess(("error",), "The outputs do not show a known task.")


def _language_model(evidence: Evidence) -> Guess | None:
    if not evidence.tokens:
        return None
    has_cache = any(is_cache(spec.name) for spec in evidence.signature.inputs)
    for name, array in evidence.floats.items():
        if array.ndim != 3 or mentions(name, *EMBEDDING_WORDS):
            continue
        width = array.shape[-1]
        if evidence.is_a("tokenclassification") or len(evidence.class_names) == width:
            continue
        ids = evidence.batches[0].inputs[evidence.tokens]
        spans_the_ids = array.shape[:2] == ids.shape and width / 2 < ids.max(initial=0) + 1 <= width
        scores_tokens = spans_the_ids or evidence.is_a("causallm", "maskedlm", "lmhead")
        if has_cache or width > _WIDER_THAN_HIDDEN or (scores_tokens and mentions(name, "logit")):
            return Guess(("perplexity",), f"{name!r} scores a vocabulary of {width:,} for each token.")
    return None


def _detector(evidence: Evidence) -> Guess | None:
    suppresses = "NonMaxSuppression" in evidence.signature.operators
    if not (evidence.takes_images or suppresses):
        return None
    layout = find_layout(evidence)
    if layout is None:
        return None
    guess = Guess(("detection",), f"{layout.boxes!r} holds boxes in an image.")
    if suppresses or mentions(layout.boxes, "box") or evidence.is_a("objectdetection"):
        return guess

    boxes, scores = pooled_boxes(layout, evidence)
    has_rows_of_boxes = evidence.floats[layout.boxes].ndim > 2 or "k" in layout.columns
    is_convincing = "e" not in layout.columns or scores.max(initial=0) > _SURE_BOX
    if has_rows_of_boxes and is_convincing and boxes.max(initial=0) > _LEAST_PIXELS:
        return guess
    return None


def _answer_spans(evidence: Evidence) -> Guess | None:
    ends = [name for name in evidence.floats if mentions(name, *SPAN_WORDS)]
    if len(ends) == 2:
        return Guess(("class",), "The outputs score where an answer starts and ends.")
    return None


def _by_outputs(evidence: Evidence) -> Guess | None:
    """Go by the output that is furthest from the model's inner workings."""
    guesses = {}
    for name in evidence.floats:
        guess = guess_output(evidence, name)
        if guess:
            guesses[name] = guess
    if not guesses:
        return None

    def drawbacks(name: str) -> tuple[bool, ...]:
        metric_names = guesses[name].metric_names
        is_inner = mentions(name, *EMBEDDING_WORDS) or metric_names[0] == "embedding"
        is_weak = metric_names[0] == "multilabel"
        is_pooled = is_inner and "error" not in metric_names  # hidden states go before their pooling
        return is_inner, is_lone_number(evidence, name), is_weak, is_pooled

    return guesses[min(guesses, key=drawbacks)]
