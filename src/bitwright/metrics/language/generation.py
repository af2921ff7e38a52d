"""Encoder-decoder models: exp(KL) - 1 over the float model's own tokens, and freely written texts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bitwright.data.text.tokenizer import Tokenizer
from bitwright.data.text.translation import require_source_tags, rules_of
from bitwright.metrics.base import Floats, Metric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.language.faults import Pair, Text, faults, is_stuck, text_of
from bitwright.metrics.language.perplexity import PerplexityMetric
from bitwright.metrics.language.texts import chrf, in_capitals, plain, word_error_rate
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.generation import NOTHING, TOKENS, WRITTEN
from bitwright.records.languages import DETECT

_LOOP_TOKENS = 64  # that are scored of a text that never ends. By hand: the rest is easy, and would dilute
_SOUND_INPUTS = ("input_features", "input_values")
_STILL = 1e-3  # the range of a silent clip's features. By hand: 30 steps of 16 bits, in a waveform


class _Sample(NamedTuple):
    texts: Pair
    reference: str


_Observed = tuple[Floats, list[_Sample]]


def generates(evidence: Evidence) -> bool:
    return evidence.data_options.generation_config is not None and TOKENS in evidence.batches[0].inputs


def _sound(batch: Batch) -> Array | None:
    return next((batch.inputs[name] for name in _SOUND_INPUTS if name in batch.inputs), None)


def _references(batch: Batch) -> list[str]:
    if batch.label is None or batch.label.dtype.kind != "U":
        return [""] * batch.size
    return list(batch.label.tolist())


class GenerationMetric(Metric):
    """Its details have these units.

    - `words_changed`, `wer`, `float_wer` and `agreement` are fractions.
    - `chrf` and `float_chrf` run from 0 to 100.
    - `kl` is in nats a token, and `tokens` is a count.
    """

    name = "generation"
    per_token = True
    description = "exp(KL) - 1 over the tokens that the float model writes"

    def __init__(self, evidence: Evidence) -> None:
        if not generates(evidence):
            raise evidence.unfit(self.name, "an encoder and a decoder, named by their folder")
        data_options = evidence.data_options
        first = evidence.batches[0]
        self.rules = rules_of(data_options)
        self._hears = _sound(first) is not None
        self._tokenizer = None if data_options.tokenizer is None else Tokenizer(data_options.tokenizer)
        if self._tokenizer and "input_ids" in first.inputs and data_options.language != DETECT:
            require_source_tags(self._tokenizer, first.inputs["input_ids"])
        self._divergence = PerplexityMetric(evidence, reads_text=False)
        self.outputs = self._divergence.outputs

    def _wanted(self, batch: Batch) -> list[Text]:
        assert batch.mask is not None
        rows = zip(batch.inputs[TOKENS], batch.mask, strict=True)
        return [text_of(tokens[real], self.rules) for tokens, real in rows]

    def _scored_positions(self, batch: Batch) -> Array:
        """[samples, positions]: where the model has a choice, and is not deep in a loop."""
        assert batch.mask is not None
        steps = np.arange(batch.mask.shape[1]) - (len(self.rules.prompt) - 1)
        stuck = np.array([is_stuck(text) for text in self._wanted(batch)])
        deep_in_a_loop = stuck[:, None] & (steps >= _LOOP_TOKENS)
        return np.asarray(batch.mask & (steps >= 0) & ~deep_in_a_loop)

    def digest(self, batch: Batch, outputs: Tensors) -> Any:
        return self._divergence.digest(replace(batch, mask=self._scored_positions(batch)), outputs)

    def distance(self, batch: Batch, digest: Any, outputs: Tensors) -> float:
        return self._divergence.distance(batch, digest, outputs)

    def _samples(self, batch: Batch, written: Array) -> list[_Sample]:
        sound = _sound(batch)
        references = _references(batch)
        samples = []
        for row, wanted in enumerate(self._wanted(batch)):
            found = text_of(written[row][written[row] != NOTHING], self.rules)
            is_silent = sound is not None and bool(np.ptp(sound[row]) < _STILL)
            samples.append(_Sample(Pair(wanted, found, is_silent), references[row]))
        return samples

    def observe(self, batch: Batch, digest: Any, outputs: Tensors) -> _Observed:
        """Only a plan that is run from its saved files writes freely."""
        samples = self._samples(batch, outputs[WRITTEN]) if WRITTEN in outputs else []
        return self._divergence.observe(batch, digest, outputs), samples

    def _spelled(self, text: Text) -> str:
        ids = text.tokens.tolist()
        return self._tokenizer.decode(ids) if self._tokenizer else " ".join(map(str, ids))

    def _words_changed(self, samples: Sequence[_Sample]) -> float:
        wanted = [self._spelled(sample.texts.wanted) for sample in samples]
        found = [self._spelled(sample.texts.found) for sample in samples]
        return word_error_rate(wanted, found)

    def _against_references(self, samples: Sequence[_Sample]) -> dict[str, float]:
        """Nobody says case or punctuation, so chrF counts them only against written references."""
        references = [sample.reference for sample in samples]
        plain_references = list(map(plain, references))
        are_transcripts = self._hears or in_capitals(references)
        sides = {
            "float_": [self._spelled(sample.texts.wanted) for sample in samples],
            "": [self._spelled(sample.texts.found) for sample in samples],
        }
        details = {}
        for prefix, texts in sides.items():
            plain_texts = list(map(plain, texts))
            details[f"{prefix}wer"] = word_error_rate(plain_references, plain_texts)
            compared = (plain_references, plain_texts) if are_transcripts else (references, texts)
            details[f"{prefix}chrf"] = chrf(*compared)
        return details

    def _details(self, samples: Sequence[_Sample]) -> dict[str, float]:
        whole = [x for x in samples if not (x.texts.wanted.goes_on or x.texts.found.goes_on)]
        details = {"words_changed": self._words_changed(whole or samples)}
        labelled = [sample for sample in whole if sample.reference]
        if self._tokenizer and labelled:
            details |= self._against_references(labelled)
        return details

    def _failure(self, samples: Sequence[_Sample]) -> str | None:
        found = faults([sample.texts for sample in samples], self._hears)
        return f"Writing freely, it {' and '.join(found)}, where the float model does not." if found else None

    def score(self, observed: Sequence[_Observed], samples: int) -> Score:
        score = self._divergence.score([table for table, _ in observed], samples)
        written = [sample for _, each in observed for sample in each]
        if not written:
            return score
        details = {**score.details, **self._details(written)}
        return replace(score, details=details, failure=self._failure(written))
