"""Gives each sample the text that the float model itself writes for it, which its decoder is measured on."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.backends.onnx_runtime.session import Session
from bitwright.data.roles import is_cache, quoted
from bitwright.data.samples import content_key
from bitwright.data.text.translation import rules_of
from bitwright.graph.load import Loaded
from bitwright.model.writing.generator import Generator, without_last
from bitwright.records import Array, Batch, DataOptions, Tensors
from bitwright.records.generation import DECODER, NOTHING, TOKENS, Rules
from bitwright.support.cache import Cache
from bitwright.support.cluster import world
from bitwright.support.events import assume, fall_back, track
from bitwright.support.scratch import Scratch
from bitwright.support.threads import in_parallel


def rules_for(data_options: DataOptions) -> Rules:
    """The model's rules of writing, which are also told to the user."""
    rules = rules_of(data_options)
    parts = ["greedy" if rules.beams == 1 else f"{rules.beams} beams", f"up to {rules.most} tokens"]
    if rules.detects_language:
        parts.append("in the language that the model detects")
    if rules.writes_timestamps:
        parts.append("with timestamps")
    elif rules.no_timestamps is not None:
        parts.append("with timestamps on half of the clips")
    assume("decoding", ", ".join(parts))
    if rules.ignored:
        fall_back(__name__, f"Texts are written without the generation config's {', '.join(rules.ignored)}.")
    return rules


def _name_unjudged_outputs(loaded: Loaded) -> None:
    """An export may also give its inner states and self-attentions, which no text or time is made from."""
    encoder, decoder = (graph.signature.outputs for graph in loaded.graphs.values())
    judged = {spec.name for spec in loaded.signature.outputs} | {"encoder_last_hidden_state"}
    names = [spec.name for spec in (*encoder[1:], *decoder) if not is_cache(spec.name)]
    unjudged = [name for name in names if name not in judged]
    if unjudged:
        fall_back(__name__, f"The text is not written from {quoted(unjudged)}, so those are not judged.")


def _content_key(batch: Batch, row: int) -> int:
    arrays = [array[row] for name, array in sorted(batch.inputs.items()) if name != TOKENS]
    return content_key(b"".join(array.tobytes() for array in arrays))


class Texts:
    """Each is written when it is first needed, and kept by its sample's place in the data."""

    def __init__(self, loaded: Loaded, scratch: Scratch, rules: Rules) -> None:
        self._loaded = loaded
        self._scratch = scratch
        self._rules = rules
        self._known: dict[int, Array] = {}
        self._driver: Generator | None = None
        self._lock = threading.Lock()
        _name_unjudged_outputs(loaded)

    def _generator(self) -> Generator:
        with self._lock:
            if self._driver is None:
                encoder, decoder = (Session.of(x.proto, self._scratch) for x in self._loaded.graphs.values())
                self._driver = Generator(encoder, decoder, self._rules)
            return self._driver

    def _timed(self, batch: Batch) -> Array:
        """[samples]: those that get timestamps. Any caller may ask Whisper for them, so half of all do."""
        logits = next(x for x in self._loaded.graphs[DECODER].signature.outputs if x.name == "logits")
        vocabulary = logits.shape[-1] if logits.shape else None
        if not self._rules.has_timestamps(vocabulary if isinstance(vocabulary, int) else 1 << 30):
            return np.zeros(batch.size, bool)
        return np.array([_content_key(batch, row) % 2 == 1 for row in range(batch.size)])

    def _write(self, batch: Batch) -> list[tuple[int, Array]]:
        keys = batch.ids.tolist()
        if not all(key in self._known for key in keys):
            generator = self._generator()
            rows = without_last(generator.write_texts(generator.encode(batch.inputs), self._timed(batch)))
            for key, row in zip(keys, rows, strict=True):
                self._known.setdefault(key, row[row != NOTHING])
        return [(key, self._known[key]) for key in keys]

    def extend(self, batch: Batch) -> Batch:
        """The batch with its texts as one more input, and with their mask in place of the encoder's."""
        source_mask = batch.source_mask if TOKENS in batch.inputs else batch.mask
        texts = [text for _, text in self._write(batch)]
        lengths = np.array([len(text) for text in texts])
        width = lengths.max()
        if source_mask is not None and source_mask.shape[1] == width:
            width += 1  # a tensor's mask is found by its shape
        mask = np.arange(width) < lengths[:, None]
        tokens = np.full(mask.shape, self._rules.prompt[0])
        tokens[mask] = np.concatenate(texts)
        return replace(batch, inputs={**batch.inputs, TOKENS: tokens}, mask=mask, source_mask=source_mask)

    def cached_step(self, inputs: Tensors) -> Tensors:
        return self._generator().cached_step(inputs)

    def write_ahead(self, parts: Sequence[Sequence[Batch]], cache: Cache) -> int:
        """Write all that a job will need, side by side. Returns the median number of steps."""
        places = [(part, at) for part in parts for at in range(len(part))]

        def write_one(place: tuple[Sequence[Batch], int]) -> list[tuple[int, Array]]:
            part, at = place
            return self._write(part[at])

        def write_all() -> dict[int, Array]:
            mine = [places[at] for at in world().share(len(places))]
            done = list(track(in_parallel(write_one, mine), "write with the float model", len(mine)))
            return {key: text for rank in world().allgather(done) for texts in rank for key, text in texts}

        written = cache.kept(("texts", repr(self._rules), list(map(len, parts))), write_all, world())
        self._known |= written
        self._driver = None
        return int(np.median([len(text) for text in written.values()])) - len(self._rules.prompt) + 1
