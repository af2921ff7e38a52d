"""Greedy search and beam search, which write the same tokens as transformers' `generate`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from bitwright.model.writing.logits import apply_rules
from bitwright.records import Array
from bitwright.records.generation import NOTHING, Rules

Step = Callable[[Array, Array | None], Array]
"""Gives the next token's logits, [rows, vocabulary], from the tokens so far, [rows, length].

Its second argument, [rows], says which row of the last call each row continues, if they have changed places.
"""


def padded(texts: Sequence[Array]) -> Array:
    """Stack texts, each [its length], into [texts, the longest length], with NOTHING after each one's end."""
    tokens = np.full((len(texts), max(map(len, texts))), NOTHING)
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text)] = text
    return tokens


def greedy_search(step: Step, prompts: Array, source: Array | None, rules: Rules, most: int) -> Array:
    """Write the likeliest token at each step.

    Args:
        step: The decoder.
        prompts: [samples, length].
        source: [samples, length]: the encoder's tokens, if it reads text.
        rules: The generation config.
        most: The number of steps at which a text is cut.

    Returns:
        [samples, length]: each prompt and its text, with NOTHING after the end.
    """
    tokens = prompts
    lengths = np.full(len(prompts), prompts.shape[1])
    has_ended = np.zeros(len(prompts), bool)
    for _ in range(most):
        scores = apply_rules(rules, step(tokens, None), tokens, source)
        chosen = scores.argmax(axis=-1)
        tokens = np.column_stack([tokens, chosen])
        lengths[~has_ended] += 1
        has_ended |= np.isin(chosen, rules.ends)
        if has_ended.all():
            break
    return padded([row[:length] for row, length in zip(tokens, lengths, strict=True)])


class _Hypothesis(NamedTuple):
    score: float
    tokens: Array


class _Finished:
    """One sample's best finished texts, as many as there are beams. Once final, it takes no more."""

    def __init__(self, rules: Rules, most: int) -> None:
        self._rules = rules
        self._most = most
        self._texts: list[_Hypothesis] = []  # the best first
        self.is_final = False

    def _score(self, log_probability: float, length: int) -> float:
        return float(log_probability / (length + self._rules.forced) ** self._rules.length_penalty)

    def add(self, text: Array, log_probability: float, length: int) -> None:
        if self.is_final or not np.isfinite(log_probability):
            return
        self._texts.append(_Hypothesis(self._score(log_probability, length), text))
        self._texts.sort(key=lambda hypothesis: -hypothesis.score)
        del self._texts[self._rules.beams :]

    def compare_with_running(self, log_probability: float, length: int) -> None:
        """Become final if the best text that still runs is not expected to join them."""
        rules = self._rules
        if len(self._texts) < rules.beams:
            return
        if rules.early_stopping == "never" and rules.length_penalty > 0:
            length = self._most
        worst_score = self._texts[-1].score
        if rules.early_stopping is True or self._score(log_probability, length) <= worst_score:
            self.is_final = True

    def best(self, default: Array) -> Array:
        return self._texts[0].tokens if self._texts else default


def _largest(values: Array, count: int) -> Array:
    """Return [rows, count]: the places of each row's largest values, the largest first."""
    places = np.argpartition(values, -count, axis=1)[:, -count:]
    order = np.argsort(-np.take_along_axis(values, places, axis=1), axis=1, kind="stable")
    return np.take_along_axis(places, order, axis=1)


def beam_search(step: Step, prompts: Array, source: Array | None, rules: Rules, most: int) -> Array:
    """Follow the `rules.beams` likeliest texts of each sample, and return the best one to finish.

    Args:
        step: The decoder. It has `rules.beams` rows for each sample, side by side.
        prompts: [samples, length].
        source: [samples * beams, length]: the encoder's tokens, if it reads text.
        rules: The generation config.
        most: The number of steps at which a text is cut.

    Returns:
        [samples, length]: each prompt and its text, with NOTHING after the end.
    """
    samples = len(prompts)
    beams = rules.beams
    tokens = np.repeat(prompts, beams, axis=0)
    first_rows = np.arange(samples)[:, None] * beams
    running = np.full((samples, beams), -np.inf, np.float32)  # log probabilities
    running[:, 0] = 0  # the other beams are only copies at first
    finished = [_Finished(rules, most) for _ in range(samples)]
    # So many candidates are taken that enough go on, even if every beam offers every end.
    candidate_count = beams * max(2, 1 + len(rules.ends))
    parents = None
    for length in range(1, most + 1):
        scores = log_softmax(step(tokens, parents), axis=-1)
        scores = apply_rules(rules, scores, tokens, source)
        vocabulary = scores.shape[1]
        totals = (scores + running.reshape(-1, 1)).reshape(samples, -1)  # [samples, beams * vocabulary]

        places = _largest(totals, candidate_count)
        totals = np.take_along_axis(totals, places, axis=1)
        rows = first_rows + places // vocabulary
        candidates = np.dstack([tokens[rows], places % vocabulary])  # [samples, candidates, length]
        is_ended = np.isin(candidates[..., -1], rules.ends) | (length == most)
        for sample, rank in np.argwhere(is_ended[:, :beams]):
            finished[sample].add(candidates[sample, rank], totals[sample, rank], length)

        going_on = np.argsort(is_ended, axis=1, kind="stable")[:, :beams]
        kept = (np.arange(samples)[:, None], going_on)
        running = totals[kept]
        parents = rows[kept].ravel()
        tokens = candidates[kept].reshape(samples * beams, -1)
        for texts, log_probability in zip(finished, running[:, 0], strict=True):
            texts.compare_with_running(log_probability, length)
        if all(texts.is_final for texts in finished):
            break
    best_running = tokens[::beams]
    return padded([texts.best(default) for texts, default in zip(finished, best_running, strict=True)])
