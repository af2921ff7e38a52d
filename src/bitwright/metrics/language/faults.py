"""The faults of a freely written text that a mean over tokens cannot see: loops, early stops, inventions.

Another wording may be longer or shorter, but it neither repeats itself nor breaks off.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from bitwright.metrics.language.texts import edit_distance
from bitwright.records import Array
from bitwright.records.generation import Rules

_REPETITIVE = 0.6  # a text repeats itself if a smaller share of its pairs of tokens are distinct. By hand
_LOOP_TIMES = 2  # a loop that ends is at least so many times as long as the other text. By hand
_LOOP_EXTRA = 16  # and this many tokens more. By hand
_LEAST_LOST = 4  # tokens that an early stop leaves out, or an invention adds. By hand
_TOKENS_PER_EDIT = 3  # a text with no more edits than one in so many tokens is the same wording. By hand
_NEARLY_NOTHING = 2  # tokens that count as no text. By hand: for silence, Whisper writes " you"
# How often a harmless plan may fail by one kind of fault. By hand: it is high, since a safer plan then ships.
LEVEL = 1 / 3
# The same for a chat model. Its replies part ways after a few tokens, so each fault comes and goes by chance.
_REPLY_LEVEL = 0.05


class Text(NamedTuple):
    """What a model writes for one sample."""

    tokens: Array
    """Those of its words, [tokens]: without the prompt, the timestamps and the end."""
    is_cut: bool = False
    """Whether it reached the limit on length."""
    goes_on: bool = False
    """Whether it ends by opening a segment, which Whisper's callers write in a further pass."""


class Pair(NamedTuple):
    """What the float model and a candidate write for one sample."""

    baseline: Text
    candidate: Text
    is_silent: bool = False


def text_of(tokens: Array, rules: Rules) -> Text:
    """Make a text from what a decoder reads: [tokens] of the prompt and the text, without its last token."""
    after_prompt = tokens[len(rules.prompt) :]
    is_timestamp = rules.is_timestamp(after_prompt)
    return Text(
        tokens=after_prompt[~is_timestamp],
        is_cut=len(after_prompt) >= rules.most - 1,
        goes_on=len(after_prompt) > 1 and bool(is_timestamp[-2:].all()),
    )


def _repeats(text: Text) -> bool:
    distinct = set(itertools.pairwise(text.tokens.tolist()))
    return len(distinct) < _REPETITIVE * (len(text.tokens) - 1)


def is_stuck(text: Text) -> bool:
    """Tell whether a text repeats itself up to the limit on length."""
    return text.is_cut and _repeats(text)


def loops(other: Text, text: Text) -> bool:
    """Tell whether a text repeats itself up to the limit, or far past the length of another that ends."""
    is_long = text.is_cut or len(text.tokens) + 1 >= _LOOP_TIMES * len(other.tokens) + _LOOP_EXTRA
    return is_long and not other.is_cut and _repeats(text)


def stops_early(other: Text, text: Text) -> bool:
    """Tell whether a text begins about as the other does, and breaks off with half of that missing."""
    missing = len(other.tokens) - len(text.tokens)
    if other.is_cut or text.goes_on or missing < max(_LEAST_LOST, len(other.tokens) / 2):
        return False
    lacks_words = not np.isin(other.tokens, text.tokens).all()  # and not just a repetition
    beginning = other.tokens[: len(text.tokens)]
    return lacks_words and _TOKENS_PER_EDIT * edit_distance(beginning, text.tokens) <= len(text.tokens)


def runs_on(other: Text, text: Text) -> bool:
    """Tell whether a text has not ended at the limit, where the other ends in half as many tokens."""
    return text.is_cut and not other.is_cut and _LOOP_TIMES * len(other.tokens) <= len(text.tokens)


def invents(other: Text, text: Text) -> bool:
    """Tell whether a text is a sentence where the other is next to nothing."""
    added = len(text.tokens) - len(other.tokens)
    return len(other.tokens) <= _NEARLY_NOTHING and not other.goes_on and added >= _LEAST_LOST


def is_beyond_chance(new: int, cured: int, level: float) -> bool:
    """Apply McNemar's exact one-sided sign test: a harmless plan is as likely to cure a fault as to add one.

    Args:
        new: The samples on which only the candidate has the fault.
        cured: Those on which only the float model has it.
        level: The most that a harmless plan's chance of True may be.
    """
    return new > 0 and bool(bdtrc(new - 1, new + cured, 0.5) <= level)


def _new_and_cured(fault: Callable[[Text, Text], bool], pairs: Sequence[Pair]) -> tuple[int, int]:
    """Count the samples on which the candidate adds a fault, and those on which it cures it."""
    new = sum(1 for pair in pairs if fault(pair.baseline, pair.candidate))
    cured = sum(1 for pair in pairs if fault(pair.candidate, pair.baseline))
    return new, cured


def faults(pairs: Sequence[Pair], hears: bool = False) -> list[str]:
    """Find what the candidate does more often than chance explains.

    Where the float model has a fault on some samples, the least change moves it to others, so the counts are
    tested. A fault that the float model never has is not excused even once.

    Args:
        pairs: One for each sample.
        hears: Whether the model writes down speech.

    Returns:
        A phrase for each fault, such as "loops on 2 of 50 samples".
    """
    phrases = []

    def test(name: str, new: int, cured: int, float_has_it: bool) -> None:
        fails = is_beyond_chance(new, cured, LEVEL) if float_has_it else new > 0
        if fails:
            phrases.append(f"{name} on {new} of {len(pairs):,} samples")

    new, cured = _new_and_cured(loops, pairs)
    test("loops", new, cured, float_has_it=any(is_stuck(pair.baseline) for pair in pairs))
    new, cured = _new_and_cured(stops_early, [pair for pair in pairs if not pair.is_silent])
    test("stops early", new, cured, float_has_it=False)
    if hears:
        new, cured = _new_and_cured(invents, pairs)
        test("invents text", new, cured, float_has_it=cured > 0)
    return phrases


def reply_faults(pairs: Sequence[Pair]) -> list[str]:
    """Like `faults`, for a chat model. Each kind fails only if the candidate has it more often."""
    kinds = {"loops": _loops_alone, "runs past the end of its turn": runs_on, "stops early": stops_early}
    phrases = []
    for name, fault in kinds.items():
        new, cured = _new_and_cured(fault, pairs)
        if is_beyond_chance(new, cured, _REPLY_LEVEL):
            phrases.append(f"{name} on {new} of {len(pairs):,} samples")
    return phrases


def _loops_alone(other: Text, text: Text) -> bool:
    """A long reply is cut too, so reaching the limit is no sign of a loop in the other."""
    return is_stuck(text) and not is_stuck(other)
