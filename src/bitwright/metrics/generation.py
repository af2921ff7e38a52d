"""Encoder-decoder models: exp(KL) - 1 over the float model's own tokens, and freely written texts."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bitwright.data.tokenizer import Tokenizer
from bitwright.metrics.base import Floats, Metric
from bitwright.metrics.ctc import edit_distance
from bitwright.metrics.evidence import Evidence
from bitwright.metrics.perplexity import PerplexityMetric
from bitwright.metrics.texts import chrf, plain, word_error_rate
from bitwright.records import Array, Batch, Score, Tensors
from bitwright.records.generation import NOTHING, TOKENS, WRITTEN, Rules, room_for

# Set by hand. Another wording may be longer or shorter, but it neither repeats itself nor breaks off.
_REPETITIVE, _LEAST_LOST = 0.6, 4


class _Sample(NamedTuple):
    wanted: Array  # the float model's tokens, after the prompt
    found: Array
    reference: str


def generates(evidence: Evidence) -> bool:
    return evidence.reading.generation_config is not None and TOKENS in evidence.batches[0].inputs


def _repeats(tokens: Array) -> bool:
    return len(set(itertools.pairwise(tokens.tolist()))) < _REPETITIVE * (len(tokens) - 1)


def loops(wanted: Array, found: Array, most: int) -> bool:
    """`most` is the length at which a text is cut."""
    return len(found) >= min(room_for(len(wanted)), most) - 1 > len(wanted) and _repeats(found)


def stops_early(wanted: Array, found: Array, most: int) -> bool:
    short = len(wanted) < most - 1 and len(wanted) - len(found) >= max(_LEAST_LOST, len(wanted) / 2)
    lost = not np.isin(wanted, found).all()  # more than a repetition
    return short and lost and 3 * edit_distance(wanted[: len(found)], found) <= len(found)


def faults(texts: Sequence[tuple[Array, Array]], most: int) -> list[str]:
    """From pairs of the float model's text and a plan's.

    Where the float model itself gets stuck on some samples, the least change moves that to others. So as many
    loops are put down to chance as twice the deviation of its own count. If it has none, none are.
    """
    chance = 2 * math.sqrt(sum(len(wanted) >= most - 1 and _repeats(wanted) for wanted, _ in texts))
    return [
        f"{what} on {count} of {len(texts):,} samples"
        for what, test, excused in (("loops", loops, chance), ("stops early", stops_early, 0))
        if (count := sum(test(*pair, most) for pair in texts)) > excused
    ]


class GenerationMetric(Metric):
    name = "generation"
    description = "exp(KL) - 1 over the tokens that the float model writes"

    def __init__(self, evidence: Evidence) -> None:
        reading = evidence.reading
        if not generates(evidence):
            raise evidence.unfit(self.name, "an encoder and a decoder, named by their folder")
        self._rules = Rules.of(reading.generation_config or {}, reading.language)
        self._tokenizer = None if reading.tokenizer is None else Tokenizer(reading.tokenizer)
        self._divergence = PerplexityMetric(evidence, reads_text=False)
        self.outputs = self._divergence.outputs

    def _chosen(self, batch: Batch) -> Batch:
        """With a mask of the positions where the model has a choice."""
        assert batch.mask is not None
        return replace(
            batch, mask=batch.mask & (np.arange(batch.mask.shape[1]) >= len(self._rules.prompt) - 1)
        )

    def digest(self, batch: Batch, outputs: Tensors) -> Any:
        return self._divergence.digest(self._chosen(batch), outputs)

    def distance(self, batch: Batch, digest: Any, outputs: Tensors) -> float:
        return self._divergence.distance(batch, digest, outputs)

    def observe(self, batch: Batch, digest: Any, outputs: Tensors) -> tuple[Floats, list[_Sample]]:
        assert batch.mask is not None
        start, texts = len(self._rules.prompt), batch.label is not None and batch.label.dtype.kind == "U"
        references = batch.label.tolist() if batch.label is not None and texts else [""] * batch.size
        rows = zip(batch.inputs[TOKENS], batch.mask, outputs.get(WRITTEN, ()), references, strict=False)
        samples = [
            _Sample(ids[real][start:], own[own != NOTHING][start:], text) for ids, real, own, text in rows
        ]
        return self._divergence.observe(batch, digest, outputs), samples

    def _text(self, tokens: Array) -> str:
        return self._tokenizer.decode(tokens.tolist()) if self._tokenizer else " ".join(map(str, tokens))

    def _compared(self, samples: Sequence[_Sample]) -> dict[str, float]:
        texts = [(self._text(x.wanted), self._text(x.found), x.reference) for x in samples]
        wanted, found, _ = zip(*texts, strict=True)
        details = {"words_changed": word_error_rate(wanted, found)}
        if self._tokenizer and (known := [row for row in texts if row[2]]):
            *sides, references = zip(*known, strict=True)
            for prefix, side in zip(("float_", ""), sides, strict=True):
                details[f"{prefix}wer"] = word_error_rate(
                    list(map(plain, references)), list(map(plain, side))
                )
                details[f"{prefix}chrf"] = chrf(references, side)
        return details

    def score(self, observed: Sequence[tuple[Floats, list[_Sample]]], samples: int) -> Score:
        score = self._divergence.score([table for table, _ in observed], samples)
        if not (written := [sample for _, each in observed for sample in each]):
            return score
        found = " and ".join(faults([(x.wanted, x.found) for x in written], self._rules.most))
        failure = f"Writing freely, it {found}, where the float model does not." if found else None
        return replace(score, details={**score.details, **self._compared(written)}, failure=failure)
