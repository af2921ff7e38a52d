"""Gives each sample the text that the float model itself writes for it, which its decoder is measured on."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bitwright.cache import Cache
from bitwright.cluster import world
from bitwright.events import assume, fall_back, track
from bitwright.graph.load import Loaded
from bitwright.records import Array, Batch, Reading, Tensors
from bitwright.records.generation import NOTHING, TOKENS, Rules
from bitwright.runtime.generation import Generator, without_last
from bitwright.runtime.session import Session
from bitwright.scratch import Scratch
from bitwright.threads import in_parallel


def rules_for(reading: Reading) -> Rules:
    rules = Rules.of(reading.generation_config or {}, reading.language)
    detected = ", in the language that the model detects" * (NOTHING in rules.prompt)
    assume("decoding", f"greedy, up to {rules.most} tokens{detected}")
    if ignored := [name for name in rules.ignored if not name.startswith("_")]:
        fall_back(
            __name__, f"Texts are written greedily, without the generation config's {', '.join(ignored)}."
        )
    return rules


class Texts:
    """Each is written when it is first needed, and kept by its sample's place in the data."""

    def __init__(self, loaded: Loaded, scratch: Scratch, rules: Rules) -> None:
        self._loaded, self._scratch, self._rules = loaded, scratch, rules
        self._known: dict[int, Array] = {}
        self._driver: Generator | None = None
        self._lock = threading.Lock()

    def _generator(self) -> Generator:
        with self._lock:
            if self._driver is None:
                encoder, decoder = (Session.of(x.proto, self._scratch) for x in self._loaded.graphs.values())
                self._driver = Generator(encoder, decoder, self._rules)
            return self._driver

    def _write(self, batch: Batch) -> dict[int, Array]:
        if not all(at in self._known for at in batch.ids):
            generator = self._generator()
            rows = without_last(generator.write(generator.encode(batch.inputs), self._rules.most))
            self._known |= {int(at): row[row != NOTHING] for at, row in zip(batch.ids, rows, strict=True)}
        return {int(at): self._known[at] for at in batch.ids}

    def extend(self, batch: Batch) -> Batch:
        texts = list(self._write(batch).values())
        lengths = np.array([len(text) for text in texts])
        width = lengths.max() + (batch.mask is not None and batch.mask.shape[1] == lengths.max())
        mask = np.arange(width) < lengths[:, None]
        tokens = np.full(mask.shape, self._rules.prompt[0])
        tokens[mask] = np.concatenate(texts)
        return replace(batch, inputs={**batch.inputs, TOKENS: tokens}, mask=mask, source_mask=batch.mask)

    def cached_step(self, inputs: Tensors) -> Tensors:
        return self._generator().cached_step(inputs)

    def write_ahead(self, parts: Sequence[Sequence[Batch]], cache: Cache) -> int:
        """All that a job will need, side by side. Returns the median number of steps."""
        places = [(part, at) for part in parts for at in range(len(part))]

        def write() -> dict[int, Array]:
            mine = [places[at] for at in world().share(len(places))]
            done = track(
                in_parallel(lambda x: self._write(x[0][x[1]]), mine), "write with the float model", len(mine)
            )
            return {
                at: text
                for rank in world().allgather(list(done))
                for each in rank
                for at, text in each.items()
            }

        self._known |= (written := cache.kept(("texts", list(map(len, parts))), write, world()))
        self._driver = None
        return int(np.median([len(text) for text in written.values()])) - len(self._rules.prompt) + 1
