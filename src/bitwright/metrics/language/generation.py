"""Encoder-decoder models: exp(KL) - 1 over the float model's own tokens, and freely written texts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bitwright.data.text.tokenizer import Tokenizer
from bitwright.data.text.translation import require_source_tags, rules_of
from bitwright.metrics.arrays import Flags, Floats
from bitwright.metrics.base import Metric
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.language.faults import Pair, Text, faults, is_stuck, text_of
from bitwright.metrics.language.perplexity import PerplexityMetric, VocabularySample
from bitwright.metrics.language.texts import as_spoken, chrf, in_capitals, word_error_rate
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.generation import NOTHING, TOKENS, WRITTEN
from bitwright.records.languages import DETECT

_LOOP_TOKENS = 64  # that are scored of a text that never ends. By hand: the rest is easy, and would dilute
_SILENT_RANGE = 1e-3  # of a silent clip's features. By hand: 30 steps of 16 bits, in a waveform
_SOUND_INPUTS = ("input_features", "input_values")


class _Sample(NamedTuple):
    texts: Pair
    reference: str  # the user's transcript or translation, or ""


class _Observation(NamedTuple):
    sums: Floats  # the perplexity metric's observation
    samples: list[_Sample]  # empty unless the candidate wrote freely


def _generates(evidence: Evidence) -> bool:
    return evidence.data_options.generation_config is not None and TOKENS in evidence.batches[0].inputs


def recognize_generation(evidence: Evidence) -> str | None:
    """Say why the generation metric applies to a model, or give None if it does not."""
    if _generates(evidence):
        return "The model is an encoder and a decoder, which writes text."
    return None


def _sound(batch: Batch) -> Array | None:
    return next((batch.inputs[name] for name in _SOUND_INPUTS if name in batch.inputs), None)


def _references(batch: Batch) -> list[str]:
    if batch.label is None or batch.label.dtype.kind != "U":
        return [""] * batch.size
    return list(batch.label.tolist())


class GenerationMetric(Metric[VocabularySample, _Observation]):
    """Compares the two decoders on the float model's text, and looks for faults in the candidate's own.

    Its details have these units:

    - `words_changed`, `wer`, `float_wer` and `agreement` are fractions.
    - `chrf` and `float_chrf` run from 0 to 100.
    - `kl` is in nats a token, and `tokens` is a count.

    Raises:
        InputError: If the model is not an encoder and a decoder.
    """

    name = "generation"
    description = "exp(KL) - 1 over the tokens that the float model writes"
    per_token = True

    def __init__(self, evidence: Evidence) -> None:
        if not _generates(evidence):
            raise evidence.unfit(self.name, "an encoder and a decoder, named by their folder")
        data_options = evidence.data_options
        batch = evidence.batches[0]
        self.rules = rules_of(data_options)
        self._hears = _sound(batch) is not None
        self._tokenizer = None if data_options.tokenizer is None else Tokenizer(data_options.tokenizer)
        if self._tokenizer and "input_ids" in batch.inputs and data_options.language != DETECT:
            require_source_tags(self._tokenizer, batch.inputs["input_ids"])
        self._divergence = PerplexityMetric(evidence, reads_text=False)
        self.outputs = self._divergence.outputs

    def _float_texts(self, batch: Batch) -> list[Text]:
        assert batch.mask is not None
        rows = zip(batch.inputs[TOKENS], batch.mask, strict=True)
        return [text_of(tokens[real], self.rules) for tokens, real in rows]

    def _scored_positions(self, batch: Batch) -> Flags:
        """Flag the [samples, positions] where the model has a choice, and is not deep in a loop."""
        assert batch.mask is not None
        steps = np.arange(batch.mask.shape[1]) - (len(self.rules.prompt) - 1)
        stuck = np.array([is_stuck(text) for text in self._float_texts(batch)])
        deep_in_a_loop = stuck[:, None] & (steps >= _LOOP_TOKENS)
        return np.asarray(batch.mask & (steps >= 0) & ~deep_in_a_loop)

    def digest(self, batch: Batch, outputs: Tensors) -> VocabularySample:
        return self._divergence.digest(replace(batch, mask=self._scored_positions(batch)), outputs)

    def distance(self, batch: Batch, digest: VocabularySample, outputs: Tensors) -> float:
        return self._divergence.distance(batch, digest, outputs)

    def _samples(self, batch: Batch, written: Array) -> list[_Sample]:
        """Pair the float model's texts with the candidate's, [samples, tokens]."""
        sound = _sound(batch)
        references = _references(batch)
        samples = []
        for row, baseline in enumerate(self._float_texts(batch)):
            tokens = written[row]
            candidate = text_of(tokens[tokens != NOTHING], self.rules)
            is_silent = sound is not None and bool(np.ptp(sound[row]) < _SILENT_RANGE)
            samples.append(_Sample(Pair(baseline, candidate, is_silent), references[row]))
        return samples

    def observe(self, batch: Batch, digest: VocabularySample, outputs: Tensors) -> _Observation:
        samples = []
        if WRITTEN in outputs:  # only a plan that is run from its saved files writes freely
            samples = self._samples(batch, outputs[WRITTEN])
        return _Observation(self._divergence.observe(batch, digest, outputs), samples)

    def score(self, observed: Sequence[_Observation], samples: int) -> Score:
        score = self._divergence.score([batch.sums for batch in observed], samples)
        written = []
        for batch in observed:
            written += batch.samples
        if not written:
            return score
        details = {**score.details, **self._text_details(written)}
        return replace(score, details=details, failure=self._failure(written))

    def _decode(self, text: Text) -> str:
        ids = text.tokens.tolist()
        if self._tokenizer:
            return self._tokenizer.decode(ids)
        return " ".join(map(str, ids))

    def _decode_both(self, samples: Sequence[_Sample]) -> tuple[list[str], list[str]]:
        float_texts = [self._decode(sample.texts.baseline) for sample in samples]
        texts = [self._decode(sample.texts.candidate) for sample in samples]
        return float_texts, texts

    def _text_details(self, samples: Sequence[_Sample]) -> dict[str, float]:
        finished = []
        for sample in samples:
            if not (sample.texts.baseline.goes_on or sample.texts.candidate.goes_on):
                finished.append(sample)
        float_texts, texts = self._decode_both(finished or samples)
        details = {"words_changed": word_error_rate(float_texts, texts)}

        labelled = [sample for sample in finished if sample.reference]
        if self._tokenizer and labelled:
            references = [sample.reference for sample in labelled]
            float_texts, texts = self._decode_both(labelled)
            details["float_wer"], details["float_chrf"] = self._wer_and_chrf(references, float_texts)
            details["wer"], details["chrf"] = self._wer_and_chrf(references, texts)
        return details

    def _wer_and_chrf(self, references: Sequence[str], texts: Sequence[str]) -> tuple[float, float]:
        """Nobody says case or punctuation, so chrF counts them only against written references."""
        spoken_references = [as_spoken(reference) for reference in references]
        spoken_texts = [as_spoken(text) for text in texts]
        error_rate = word_error_rate(spoken_references, spoken_texts)
        if self._hears or in_capitals(references):
            return error_rate, chrf(spoken_references, spoken_texts)
        return error_rate, chrf(references, texts)

    def _failure(self, samples: Sequence[_Sample]) -> str | None:
        phrases = faults([sample.texts for sample in samples], self._hears)
        if not phrases:
            return None
        return f"Writing freely, it {' and '.join(phrases)}, where the float model does not."
