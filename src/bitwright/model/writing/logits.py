"""What a generation config does to the scores of the next token: transformers' logits processors, in order.

Scores are [rows, vocabulary], and are changed in place. Tokens are [rows, length], and begin with the prompt.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import log_softmax, logsumexp

from bitwright.records import Array
from bitwright.records.generation import Bias, Rules


def apply_rules(rules: Rules, scores: Array, tokens: Array, source: Array | None) -> Array:
    """Adjust the scores that the next token is chosen by.

    Args:
        rules: The generation config.
        scores: [rows, vocabulary]: logits for greedy search, or log probabilities for beam search. They are
            overwritten.
        tokens: [rows, length]: each row's prompt, and what it has written so far.
        source: [rows, length]: the encoder's tokens, if it reads text.

    Returns:
        [rows, vocabulary]. A token that may not come next has -inf.
    """
    written = tokens.shape[1] - len(rules.prompt)
    _add_biases(scores, tokens, rules.biases)
    if source is not None:
        _penalize(scores, source, 1 / rules.source_penalty)
        _bar_ngrams(scores, tokens, source, rules.source_no_repeat)
    _penalize(scores, tokens, rules.penalty)
    _bar_ngrams(scores, tokens, tokens, rules.no_repeat)
    if written < rules.least:
        _bar(scores, rules.ends)
    if rules.forced_ends and written == rules.most - 1:
        scores[:] = -np.inf
        scores[:, rules.forced_ends] = 0
    if rules.end_boost:
        _boost_ends(scores, rules, written + rules.forced)
    _bar(scores, rules.suppressed)
    if written == 0:
        _bar(scores, rules.suppressed_first)
    if rules.writes_timestamps:
        for row_scores, row_tokens in zip(scores, tokens, strict=True):
            _keep_timestamps_in_order(row_scores, row_tokens[len(rules.prompt) :], rules)
    if rules.renormalizes:
        return np.asarray(log_softmax(scores, axis=-1))
    return scores


def _bar(scores: Array, tokens: Sequence[int]) -> None:
    in_vocabulary = [token for token in tokens if 0 <= token < scores.shape[1]]
    scores[:, in_vocabulary] = -np.inf


def _add_biases(scores: Array, tokens: Array, biases: Sequence[Bias]) -> None:
    for sequence, bias in biases:
        *before, last = sequence
        start = tokens.shape[1] - len(before)
        if start >= 0 and last < scores.shape[1]:
            matches = (tokens[:, start:] == before).all(axis=1)
            scores[matches, last] += bias


def _penalize(scores: Array, seen: Array, penalty: float) -> None:
    """Lower the scores of the tokens in `seen`, [rows, length], or raise them if `penalty` is under 1."""
    if penalty == 1:
        return
    old = np.take_along_axis(scores, seen, axis=1)
    new = np.where(old < 0, old * penalty, old / penalty)
    np.put_along_axis(scores, seen, new, axis=1)


def _bar_ngrams(scores: Array, tokens: Array, seen: Array, size: int) -> None:
    """Bar each token that would complete an n-gram of `seen`, [rows, length]."""
    start = tokens.shape[1] - (size - 1)
    if not 0 < size <= seen.shape[1] or start < 0:
        return
    ngrams = sliding_window_view(seen, size, axis=1)
    is_begun = (ngrams[..., :-1] == tokens[:, None, start:]).all(axis=-1)
    rows, places = np.nonzero(is_begun)
    scores[rows, ngrams[rows, places, -1]] = -np.inf


def _boost_ends(scores: Array, rules: Rules, length: int) -> None:
    start, factor = rules.end_boost
    if length > start:
        old = scores[:, rules.ends]
        magnitude = np.where(np.isfinite(old), np.abs(old), 0)
        scores[:, rules.ends] = old + magnitude * (factor ** (length - start) - 1)


def _keep_timestamps_in_order(scores: Array, text: Array, rules: Rules) -> None:
    """Apply Whisper's rules to one row: each segment lies between two timestamps, and time never runs back.

    Args:
        scores: [vocabulary].
        text: [length]: the tokens after the prompt.
        rules: The generation config.
    """
    assert rules.no_timestamps is not None
    first_timestamp = rules.no_timestamps + 1
    is_timestamp = rules.is_timestamp(text)
    scores[rules.no_timestamps] = -np.inf
    if not len(text):  # a text begins with a timestamp
        scores[:first_timestamp] = -np.inf
        if rules.latest_start is not None:
            scores[first_timestamp + rules.latest_start + 1 :] = -np.inf
        return
    closes_segment = len(text) > 1 and is_timestamp[-1] and not is_timestamp[-2]
    if closes_segment:  # the next segment's start follows, or the end
        scores[: min(rules.ends, default=first_timestamp)] = -np.inf
    elif is_timestamp[-1]:  # words follow a segment's start
        scores[first_timestamp:] = -np.inf
    if is_timestamp.any():
        latest = text[is_timestamp][-1]
        earliest_allowed = latest if closes_segment else latest + 1
        scores[first_timestamp:earliest_allowed] = -np.inf
    # A timestamp comes next if all of them together are likelier than any one word.
    if logsumexp(scores[first_timestamp:]) > scores[:first_timestamp].max():
        scores[:first_timestamp] = -np.inf
