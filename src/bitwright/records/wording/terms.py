"""Drops and scores in the words of their fields, each with its unit."""

import re
from collections.abc import Callable, Mapping

from bitwright.records.wording.units import percent

# What follows a drop, by the metric's name.
_LOST = {
    "class": "of accuracy",
    "answers": "of exact answers",
    "agreement": "of labels changed",
    "iou": "of mean IoU over the rare classes",
    "auc": "of AUC",
    "multilabel": "of F1",
    "entities": "of entity F1",
    "search": "of NDCG@10 in search",
    "similarity": "of Spearman correlation on pair similarities",
    "embedding": "of Spearman correlation on pair similarities",  # as reports of earlier releases name it
    "rank": "of Spearman correlation in ranking",
    "perplexity": "more perplexity",
    "generation": "more perplexity on the float model's texts",
    "chat": "more perplexity on replies",
    "language": "of detected languages changed",
    "timestamps": "more perplexity on the float model's timestamps",
    "word_times": "of word times moved by over 0.2 s",
    "residual": "error, relative to the output's difference from the input",
    "alarms": "of normal samples added as false alarms",
    "detection": "of mAP@0.5",
    "ctc": "character error rate against the float model",
    "transducer": "token error rate against the float model",
    "audio": "log-mel distance",
    "error": "error, relative to the output's spread",
}


def lost(metric: str, drop: float | None) -> str:
    """Word a drop, such as "0.52% of NDCG@10 in search". A user's function goes by its own name."""
    return f"{percent(drop)} {_LOST.get(metric, f'by {metric}')}"


def _share(value: float) -> str:
    return percent(100 * value)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) else f"{value:.4g}"


def _out_of_100(value: float) -> str:
    return f"{value:.1f} of 100"


Term = tuple[str, Callable[[float], str]]
"""A figure's label, and the function that writes its value."""

_TERMS: dict[str, Term] = {
    "accuracy": ("accuracy", _share),
    "agreement": ("same answer as the float model", _share),
    "counted_drop": ("drop by a plain count", percent),
    "f1": ("F1", _share),
    "expected_auc": ("AUC (estimated without labels)", _share),
    "rare_classes": ("rare classes", _number),
    "rare_share": ("their share of the decisions", _share),
    "reconstruction_error_rise": ("rise in reconstruction error", percent),
    "languages_changed": ("detected languages changed", _share),
    "timestamps": ("timestamps compared", _number),
    "timestamps_moved": ("timestamps moved by over 0.2 s", _share),
    "timed_tokens": ("tokens timed", _number),
    "cosine": ("mean cosine to the float vector", _number),
    "worst_cosine": ("least cosine", _number),
    "float_index_drop": ("NDCG@10 lost on an index of float vectors (estimated)", percent),
    "recall_at_10": ("recall@10 on such an index", _share),
    "random_pairs_drop": ("Spearman correlation lost on random pairs", percent),
    "neighbour_accuracy": ("nearest-neighbour accuracy", _share),
    "ndcg_at_10": ("NDCG@10 against the float model", _share),
    "mrr": ("MRR against the float model", _share),
    "label_ndcg_at_10": ("NDCG@10 on your judgments", _share),
    "label_mrr": ("MRR on your judgments", _share),
    "spearman": ("Spearman correlation with the labels", _number),
    "overall_drop": ("drop over all queries at once", percent),
    "kl": ("KL divergence", _number),
    "perplexity_rise": ("rise in perplexity on these texts", percent),
    "words_changed": ("words changed", _share),
    "lines_changed": ("transcripts changed", _share),
    "replies_changed": ("greedy replies changed", _share),
    "replies_ended": ("replies that end within the limit", _share),
    "wer": ("word error rate", _share),
    "cer": ("character error rate", _share),
    "chrf": ("chrF", _out_of_100),
    "map_50": ("mAP@0.5 against the float model", _share),
    "map_50_to_95": ("mAP@0.5:0.95 against the float model", _share),
    "label_map_50": ("mAP@0.5 on your labels", _share),
    "label_map_50_to_95": ("mAP@0.5:0.95 on your labels", _share),
    "score": ("your function's score", _number),
}
# For the keys that hold a range of lengths or an output's name.
_PATTERNS: dict[str, Term] = {
    r"cosine_(\d+)_to_(\d+)_tokens": (r"cosine at \1 to \2 tokens", _number),
    r"drop_(\d+)_to_(\d+)_tokens": (r"drop at \1 to \2 tokens (estimated)", percent),
    r"error:(.*)": (r"error of \1", percent),
    r"changed:(.*)": (r"values of \1 changed", percent),
}
_BY_LENGTH = re.compile(r"\w+_\d+_to_\d+_tokens")


def _term(key: str) -> Term:
    for pattern, (label, write) in _PATTERNS.items():
        match = re.fullmatch(pattern, key, re.DOTALL)
        if match:
            return match.expand(label), write
    return _TERMS.get(key, (key.replace("_", " "), _number))


def scores(details: Mapping[str, float | None], brief: bool = False) -> list[tuple[str, str]]:
    """Word a metric's further figures.

    Args:
        details: The figures, by their keys in the report.
        brief: Whether to leave out those for each range of lengths.

    Returns:
        A label and a value for each finite figure. If the float model has one too, it comes before an arrow.
    """
    known = {key: value for key, value in details.items() if value is not None}
    rows = []
    for key, value in known.items():
        is_shown_with_another = key.startswith("float_") and key.removeprefix("float_") in known
        if is_shown_with_another or (brief and _BY_LENGTH.fullmatch(key)):
            continue
        label, write = _term(key)
        text = write(value)
        if f"float_{key}" in known:
            text = f"{write(known[f'float_{key}'])} -> {text}"
        rows.append((label, text))
    return rows
