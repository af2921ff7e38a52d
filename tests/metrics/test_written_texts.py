"""The faults and scores of freely written texts."""

import numpy as np
import pytest
from scipy.stats import binomtest, poisson

from bitwright.metrics.language.faults import (
    LEVEL,
    Pair,
    Text,
    faults,
    is_beyond_chance,
    loops,
    reply_faults,
    stops_early,
    text_of,
)
from bitwright.metrics.language.texts import as_spoken, chrf, in_capitals, word_error_rate
from bitwright.records.generation import Rules

SOUND = Text(np.arange(12))
ENDLESS = Text(np.resize([7, 8], 127), is_cut=True)
EMPTY = Text(np.arange(0))


@pytest.mark.parametrize(
    ("found", "fault"),
    [
        (range(10), None),
        (range(50, 53), None),  # another, shorter wording
        (range(100, 140), None),  # a longer one
        (range(3), stops_early),
        ([], stops_early),
        ([0, 1, 2] + [7, 8] * 20, loops),
    ],
)
def test_what_counts_as_a_fault(found, fault):
    text = Text(np.array(found, int))
    assert [x for x in (loops, stops_early) if x(Text(np.arange(10)), text)] == [fault] * bool(fault)
    assert not any(x(ENDLESS, text) for x in (loops, stops_early))


def looping(both, cured, new):
    pairs = [Pair(ENDLESS, ENDLESS)] * both + [Pair(ENDLESS, SOUND)] * cured + [Pair(SOUND, ENDLESS)] * new
    return pairs + [Pair(SOUND, SOUND)] * (50 - len(pairs))


@pytest.mark.parametrize(
    ("both", "cured", "new", "fails"),
    [(0, 0, 1, True), (9, 0, 1, False), (9, 0, 2, True), (0, 1, 2, False), (0, 1, 3, True), (0, 9, 7, False)],
)
def test_new_loops_are_held_against_those_that_are_cured(both, cured, new, fails):
    assert faults(looping(both, cured, new)) == [f"loops on {new} of 50 samples"] * fails


def test_the_sign_test_is_scipys():
    for new, cured in np.ndindex(8, 8):
        chance = binomtest(new, max(new + cured, 1), alternative="greater").pvalue
        assert is_beyond_chance(new, cured, 0.3) == (chance <= 0.3)


def test_a_harmless_plan_fails_no_more_often_than_is_stated():
    """At worst, each model's loops are on other samples. Their numbers are then independent."""
    fails = np.array([[bool(faults(looping(0, cured, new))) for new in range(20)] for cured in range(20)])
    for mean in (0.1, 0.5, 0.7, 1, 1.5, 2, 4, 8):
        chances = poisson.pmf(np.arange(20), mean)
        assert chances @ fails @ chances <= LEVEL


def test_text_that_is_invented_fails_a_speech_model_and_less_of_it_does_not():
    assert faults([Pair(EMPTY, SOUND, is_silent=True)], hears=True) == ["invents text on 1 of 1 samples"]
    assert not faults([Pair(EMPTY, SOUND)])
    assert not faults([Pair(SOUND, EMPTY, is_silent=True)], hears=True)
    assert faults([Pair(SOUND, EMPTY)], hears=True) == ["stops early on 1 of 1 samples"]


def test_a_text_that_opens_another_segment_has_not_stopped():
    rules = Rules.of({"decoder_start_token_id": 50, "no_timestamps_token_id": 60})
    closed = text_of(np.array([50, 61, 0, 1, 2, 70]), rules)
    opened = text_of(np.array([50, 61, 0, 1, 2, 70, 70]), rules)
    assert closed.tokens.tolist() == opened.tokens.tolist() == [0, 1, 2]
    assert stops_early(SOUND, closed)
    assert not stops_early(SOUND, opened)


def test_the_text_scores_on_worked_examples():
    assert word_error_rate([as_spoken("It's a cat, Tom!")], [as_spoken("its the cat tom now")]) == 2 / 4
    assert chrf(["abc"], ["abd"]) == pytest.approx(100 * (2 / 3 + 1 / 2 + 0) / 3)
    assert in_capitals(["IT'S A CAT", "McKAY"])
    assert not any(map(in_capitals, (["It's a BBC programme"], ["这是一个 AI 模型"])))


FINISHED = Text(np.arange(30))
LONG = Text(np.arange(96), is_cut=True)
SPOILT_REPLIES = {
    "loops": Text(np.tile([1, 2, 3], 32), is_cut=True),
    "runs past the end of its turn": LONG,
    "stops early": Text(np.arange(6)),
}


@pytest.mark.parametrize("fault", SPOILT_REPLIES)
def test_a_chat_model_fails_only_by_a_fault_that_it_has_more_often(fault):
    sound = LONG if fault == "loops" else FINISHED
    spoilt = [Pair(sound, SPOILT_REPLIES[fault])]
    cured = [Pair(SPOILT_REPLIES[fault], sound)]
    same = [Pair(sound, sound)] * 35
    assert reply_faults(same + 5 * spoilt) == [f"{fault} on 5 of 40 samples"]
    assert reply_faults(same + 5 * spoilt + 3 * cured) == []
    assert reply_faults(same + 5 * cured) == []
