"""What a few runs of the float model show of its task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bitwright.data.roles import is_cache, token_input
from bitwright.records import Array, Batch, DataOptions, Run, Signature, Tensors, TensorSpec
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

EMBEDDING_WORDS = ("sentence_embedding", "embed", "last_hidden", "hidden_state", "pooler")
CLASS_WORDS = ("logit", "prob", "class", "softmax")


def says(name: str, *words: str) -> bool:
    return any(word in name.lower() for word in words)


@dataclass(frozen=True, eq=False)
class Evidence:
    signature: Signature
    batches: Sequence[Batch]
    outputs: Sequence[Tensors]
    data_options: DataOptions
    calibration: Sequence[Batch] = ()
    """All the batches that may be looked at; the outputs are for the first few."""
    run: Run | None = None
    """The float model."""
    scratch: Scratch | None = None

    def only(self, *names: str) -> "Evidence":
        """As if the model had no other outputs."""
        return replace(self, outputs=[{name: each[name] for name in names} for each in self.outputs])

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        """The outputs that are tensors, and not state."""
        state = {output for output, _ in self.data_options.state_pairs}
        arrays = {name for name, value in self.outputs[0].items() if isinstance(value, np.ndarray)} - state
        found = [spec for spec in (*self.signature.outputs, *self.signature.sequences) if spec.name in arrays]
        if not found:
            raise InputError("The model has no tensor output to score, apart from its state.")
        return found

    @cached_property
    def scored(self) -> list[TensorSpec]:
        """Those that are not a decoder's cache either."""
        return [spec for spec in self.tensors if not is_cache(spec.name)] or self.tensors

    @cached_property
    def floats(self) -> dict[str, Array]:
        """The first batch's floating-point outputs."""
        arrays = {spec.name: self.outputs[0][spec.name] for spec in self.scored}
        return {name: array for name, array in arrays.items() if array.dtype.kind == "f"}

    def all_of(self, name: str) -> list[Array]:
        return [each[name] for each in self.outputs]

    def spec(self, name: str) -> TensorSpec:
        return next(spec for spec in self.tensors if spec.name == name)

    def config(self, key: str) -> Any:
        return (self.data_options.model_config or {}).get(key)

    def is_a(self, *words: str) -> bool:
        """Whether the config names an architecture with one of these words."""
        return says(str(self.config("architectures")), *words)

    @cached_property
    def class_names(self) -> Sequence[str]:
        named = self.config("id2label")
        named = {str(key): str(name) for key, name in named.items()} if isinstance(named, Mapping) else {}
        return self.data_options.class_names or [named.get(str(place), "") for place in range(len(named))]

    @cached_property
    def has_queries(self) -> bool:
        """Whether most samples share their query with another."""
        if self.batches[0].group is None:
            return False
        keys = np.concatenate([x.group for x in self.calibration or self.batches if x.group is not None])
        counts = np.unique(keys, return_counts=True)[1]
        return bool(2 * counts[counts > 1].sum() >= len(keys))

    @cached_property
    def tokens(self) -> str | None:
        spec = token_input(self.signature)
        return spec.name if spec else None

    @cached_property
    def takes_images(self) -> bool:
        inputs = self.batches[0].inputs.values()
        return any(x.ndim == 4 and {x.shape[1], x.shape[3]} & {1, 3} for x in inputs)

    def pick(self, metric: str, ranks: Sequence[int], *preferred: str) -> str:
        """The float output of a fitting rank, by the first of the preferred words that its name has."""
        names = [name for name, array in self.floats.items() if array.ndim in ranks]
        if not names:
            raise self.unfit(metric, f"a float output with {' or '.join(map(str, ranks))} axes")
        return next((name for word in preferred for name in names if says(name, word)), names[0])

    def unfit(self, metric: str, needs: str) -> InputError:
        shapes = ", ".join(f"{s.name!r} {list(self.outputs[0][s.name].shape)}" for s in self.scored[:8])
        return InputError(
            f"The {metric} metric needs {needs}, and the model gives {shapes}. "
            "Use --metric error, or name your own function."
        )
