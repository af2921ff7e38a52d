"""The faults of a freely written text that a mean over tokens cannot see: loops, early stops, inventions."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from bitwright.metrics.language.ctc import edit_distance
from bitwright.records import Array
from bitwright.records.generation import Rules

# Set by hand. Another wording may be longer or shorter, but it neither repeats itself nor breaks off.
_REPETITIVE = 0.6  # the share of a text's pairs of tokens that are distinct
_LEAST_LOST = 4  # tokens
_NEARLY_NOTHING = 2  # tokens. For silence, Whisper writes " you"
LEVEL = 1 / 3
"""How often a harmless plan may fail by one kind of fault. It is high, since a safer plan then ships."""


class Text(NamedTuple):
    tokens: Array
    """Those of its words: without the prompt, the timestamps and the end."""
    is_cut: bool = False
    """It reached the limit on length."""
    goes_on: bool = False
    """It ends by opening a segment, which Whisper's callers write in a further pass."""


class Pair(NamedTuple):
    """What the float model and a plan write for one sample."""

    wanted: Text
    found: Text
    is_silent: bool = False


def text_of(tokens: Array, rules: Rules) -> Text:
    """From what a decoder reads: the prompt and the text, without its last token."""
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
    return text.is_cut and _repeats(text)


def loops(wanted: Text, found: Text) -> bool:
    """Whether it repeats itself up to the limit, or to twice the other's length and 16 tokens more."""
    is_long = found.is_cut or len(found.tokens) + 1 >= 2 * len(wanted.tokens) + 16
    return is_long and not wanted.is_cut and _repeats(found)


def stops_early(wanted: Text, found: Text) -> bool:
    """Whether it writes about what the other begins with, and breaks off with half of it missing."""
    missing = len(wanted.tokens) - len(found.tokens)
    if wanted.is_cut or found.goes_on or missing < max(_LEAST_LOST, len(wanted.tokens) / 2):
        return False
    lacks_words = not np.isin(wanted.tokens, found.tokens).all()  # and not just a repetition
    beginning = wanted.tokens[: len(found.tokens)]
    return lacks_words and 3 * edit_distance(beginning, found.tokens) <= len(found.tokens)


def invents(wanted: Text, found: Text) -> bool:
    """Whether it writes a sentence where the other hears next to nothing."""
    added = len(found.tokens) - len(wanted.tokens)
    return len(wanted.tokens) <= _NEARLY_NOTHING and not wanted.goes_on and added >= _LEAST_LOST


def is_beyond_chance(new: int, cured: int, level: float) -> bool:
    """The exact one-sided sign test (McNemar's): a harmless plan is as likely to cure a fault as to add one.

    Args:
        new: The samples on which only the plan has the fault.
        cured: Those on which only the float model has it.
        level: The most that a harmless plan's chance of True may be.
    """
    return new > 0 and bool(bdtrc(new - 1, new + cured, 0.5) <= level)


def _counts(fault: Callable[[Text, Text], bool], pairs: Sequence[Pair]) -> tuple[int, int]:
    """The samples on which the plan adds the fault, and those on which it cures it."""
    new = sum(fault(pair.wanted, pair.found) for pair in pairs)
    cured = sum(fault(pair.found, pair.wanted) for pair in pairs)
    return new, cured


def faults(pairs: Sequence[Pair], hears: bool = False) -> list[str]:
    """What the plan does more often than chance explains, each as a phrase.

    Where the float model has a fault on some samples, the least change moves it to others, so the counts are
    tested. A fault that the float model never has is not excused even once.

    Args:
        pairs: One for each sample.
        hears: Whether the model writes down speech.
    """
    spoken = [pair for pair in pairs if not pair.is_silent]
    counts = {"loops": _counts(loops, pairs), "stops early": _counts(stops_early, spoken)}
    float_has_it = {"loops": any(is_stuck(pair.wanted) for pair in pairs), "stops early": False}
    if hears:
        counts["invents text"] = _counts(invents, pairs)
        float_has_it["invents text"] = counts["invents text"][1] > 0

    found = []
    for name, (new, cured) in counts.items():
        fails = is_beyond_chance(new, cured, LEVEL) if float_has_it[name] else new > 0
        if fails:
            found.append(f"{name} on {new} of {len(pairs):,} samples")
    return found
