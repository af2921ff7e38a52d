"""What Whisper gives beside its words: the language, the timestamps and the times of words."""

import numpy as np
import pytest
from data.samples import spec, takes
from scipy.special import softmax
from scipy.stats import entropy, norm

from bitwright import InputError
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.language.speech import generation_metrics
from bitwright.records import Batch, DataOptions

CLIPS = 200
FRAMES = 120
ENGLISH, GERMAN, NO_SPEECH, NO_TIMESTAMPS, ZERO = 11, 12, 15, 16, 17
CONFIG = {
    "eos_token_id": 9,
    "decoder_start_token_id": 10,
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
    "task_to_id": {"transcribe": 13},
    "task": "transcribe",
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "alignment_heads": [[0, 1]],
}
TEXTS = [[10, ENGLISH, 13, NO_TIMESTAMPS, 1, 2, 3, 4], [10, ENGLISH, 13, ZERO, 1, 2, 3, ZERO + 20]]
TOKENS = np.tile(TEXTS, (CLIPS // 2, 1))
BATCH = Batch({"decoder_input_ids": TOKENS}, -1 - np.arange(CLIPS), mask=np.ones(TOKENS.shape, bool))
LOGITS = np.random.default_rng(0).normal(size=(*TOKENS.shape, 300)).astype(np.float32)
LOGITS[:, 0, GERMAN] = 10
LOGITS[:, 0, ENGLISH] = 10 + np.random.default_rng(1).uniform(0, 4, CLIPS)


def attending(frames):
    """[clips, 2 heads, tokens, frames], with each token's attention around its own frame."""
    shares = softmax(-((np.arange(FRAMES) - np.array(frames)[:, None]) ** 2) / 50, axis=-1)
    return np.broadcast_to(shares, (CLIPS, 2, *shares.shape)).astype(np.float32)


FLOAT = {"logits": LOGITS, "cross_attentions.0": attending([0, 0, 0, 0, 10, 40, 70, 110])}


def metrics(outputs=FLOAT, language=None, **config):
    signature = takes(spec("decoder_input_ids", "N", "T", dtype=np.int64), gives=list(map(spec, outputs)))
    data_options = DataOptions(generation_config=CONFIG | config, language=language)
    return {x.name: x for x in generation_metrics(Evidence(signature, [BATCH], [outputs], data_options))}


def score(name, found, wanted=FLOAT):
    metric = metrics(wanted)[name]
    tally = metric.tally(None)
    tally.add(BATCH, metric.reference(BATCH, wanted), wanted | found)
    return tally.result()


def test_only_what_the_model_gives_is_scored():
    assert list(metrics()) == ["generation", "language", "timestamps", "word_times"]
    assert list(metrics({"logits": LOGITS[..., :ZERO]}, "en")) == ["generation"]
    with pytest.raises(InputError, match=r"head 0 of 'cross_attentions\.3'"):
        metrics(alignment_heads=[[3, 0]])


@pytest.mark.parametrize("name", ["language", "timestamps", "word_times"])
def test_the_float_model_loses_nothing_and_broken_outputs_fail(name):
    assert score(name, {}).drop == pytest.approx(0, abs=1e-6)
    assert score(name, {}).upper < 0.5
    assert score(name, {key: np.full_like(array, np.nan) for key, array in FLOAT.items()}).failure


def test_a_changed_language_counts_though_no_word_changes():
    drops = []
    for seed in range(8):
        found = LOGITS.copy()
        found[:, 0, GERMAN] += np.random.default_rng(seed).normal(0, 0.7, CLIPS)
        language = score("language", {"logits": found})
        assert language.details == {"languages_changed": (found[:, 0, GERMAN] > found[:, 0, ENGLISH]).mean()}
        drops.append(language.drop)
    margins = LOGITS[:, 0, ENGLISH] - LOGITS[:, 0, GERMAN]
    assert np.mean(drops) == pytest.approx(100 * norm.sf(margins / 0.7).mean(), rel=0.2)
    assert score("generation", {"logits": found}).drop == pytest.approx(0, abs=1e-4)


def test_clear_languages_confirm_the_budget_and_silence_has_none():
    wanted = LOGITS.copy()
    wanted[:, 0, ENGLISH] += 5
    wanted[:20, 0, [ENGLISH, NO_SPEECH]] = 10.01, 20
    found = wanted.copy()
    found[:, 0, GERMAN] += np.random.default_rng(2).normal(0, 0.5, CLIPS)
    language = score("language", {"logits": found}, {"logits": wanted})
    assert language.samples == CLIPS - 20
    assert language.upper < 0.5


def test_timestamps_are_scored_by_themselves():
    found = LOGITS.copy()
    found[..., ZERO:] += np.random.default_rng(2).normal(0, 0.3, found[..., ZERO:].shape)
    before, after = (softmax(x[1::2, [2, 6], ZERO:], axis=-1) for x in (LOGITS, found))
    timestamps = score("timestamps", {"logits": found})
    assert timestamps.drop == pytest.approx(100 * np.expm1(entropy(before, after, axis=-1).mean()), rel=1e-3)
    assert timestamps.samples == CLIPS // 2
    assert timestamps.details["timestamps"] == CLIPS


def test_a_word_that_moves_counts():
    assert score("word_times", {"cross_attentions.0": attending([0, 0, 0, 0, 10, 44, 70, 110])}).drop == 0
    assert score("word_times", {"cross_attentions.0": attending([0, 0, 0, 0, 10, 40, 55, 75])}).drop == 25
