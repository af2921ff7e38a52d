"""What a few runs of the float model show of its task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitwright.data.roles import is_cache, token_input
from bitwright.records import Array, Batch, DataOptions, Run, Signature, Tensors, TensorSpec
from bitwright.records.voice import PROSODY
from bitwright.support.errors import InputError
from bitwright.support.scratch import Scratch

# Words in the names of outputs, the most telling first.
EMBEDDING_WORDS = ("sentence_embedding", "embed", "last_hidden", "hidden_state", "pooler")
CLASS_WORDS = ("logit", "prob", "class", "softmax")
SPAN_WORDS = ("start_logit", "end_logit")
IMAGE_CHANNELS = (1, 3)  # grey, or colour
_MOST_NAMED = 8  # outputs that an error message lists. By hand


def mentions(name: str, *words: str) -> bool:
    """Tell whether a name, in lower case, contains one of the words."""
    return any(word in name.lower() for word in words)


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a metric is chosen by and fitted to.

    Attributes:
        signature: The model's inputs and outputs.
        batches: The first few batches of the data.
        outputs: The float model's outputs for each of those.
        data_options: The options about the data, which include the model's configs.
        calibration: All the batches that may be looked at, starting with `batches`.
        run: The float model, for a metric that needs to see more of them.
        scratch: A place on disk, for a metric that must keep whole outputs.
    """

    signature: Signature
    batches: Sequence[Batch]
    outputs: Sequence[Tensors]
    data_options: DataOptions
    calibration: Sequence[Batch] = ()
    run: Run | None = None
    scratch: Scratch | None = None

    def only(self, *names: str) -> "Evidence":
        """Return the evidence as if the model had only these outputs."""
        narrowed = []
        for outputs in self.outputs:
            narrowed.append({name: outputs[name] for name in names})
        return replace(self, outputs=narrowed)

    def results(self) -> Iterator[tuple[Batch, Tensors]]:
        """Pair each batch with the float model's outputs for it."""
        return zip(self.batches, self.outputs, strict=True)

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        """The outputs that are tensors, and are not a stream's state."""
        state = {output for output, _ in self.data_options.state_pairs}
        arrays = {name for name, value in self.outputs[0].items() if isinstance(value, np.ndarray)}
        declared = (*self.signature.outputs, *self.signature.sequences)
        specs = [spec for spec in declared if spec.name in arrays and spec.name not in state]
        if not specs:
            raise InputError("The model has no tensor output to score, apart from its state.")
        return specs

    @cached_property
    def scored(self) -> list[TensorSpec]:
        """The `tensors` that are not a decoder's cache, or all of them if there is nothing else."""
        return [spec for spec in self.tensors if not is_cache(spec.name)] or self.tensors

    @cached_property
    def floats(self) -> dict[str, Array]:
        """The first batch's values of the `scored` outputs that are floating-point.

        A voice's durations and pitch say nothing of its task, and are left out.
        """
        arrays = {spec.name: self.outputs[0][spec.name] for spec in self.scored if spec.name not in PROSODY}
        return {name: array for name, array in arrays.items() if array.dtype.kind == "f"}

    def all_of(self, name: str) -> list[Array]:
        """List one output's array for each batch."""
        return [outputs[name] for outputs in self.outputs]

    def values_of(self, name: str) -> Array:
        """Join one output's values from all the batches, as [values]."""
        return np.concatenate([array.reshape(-1) for array in self.all_of(name)])

    def spec(self, name: str) -> TensorSpec:
        """Look up what the graph says of an output."""
        return next(spec for spec in self.tensors if spec.name == name)

    def config(self, key: str) -> object:
        """Look up an entry of the model's config.json, or give None."""
        return (self.data_options.model_config or {}).get(key)

    def is_a(self, *words: str) -> bool:
        """Tell whether the config names an architecture with one of these lower-case words."""
        return mentions(str(self.config("architectures")), *words)

    @cached_property
    def class_names(self) -> Sequence[str]:
        """The names of the classes in order, from the user or else from the config. There may be none."""
        if self.data_options.class_names:
            return self.data_options.class_names
        id2label = self.config("id2label")
        if not isinstance(id2label, Mapping):
            return []
        names = {str(number): str(name) for number, name in id2label.items()}
        return [names.get(str(number), "") for number in range(len(names))]

    @cached_property
    def has_queries(self) -> bool:
        """Whether most samples share their query with another."""
        if self.batches[0].group is None:
            return False
        batches = self.calibration or self.batches
        queries = np.concatenate([batch.group for batch in batches if batch.group is not None])
        _, counts = np.unique(queries, return_counts=True)
        sharing = counts[counts > 1].sum()
        return bool(2 * sharing >= len(queries))

    @cached_property
    def tokens(self) -> str | None:
        """The name of the input that takes token ids, if there is one."""
        spec = token_input(self.signature)
        return spec.name if spec else None

    @cached_property
    def takes_images(self) -> bool:
        """Whether an input has the shape of images, with the channels first or last."""
        for array in self.batches[0].inputs.values():
            if array.ndim == 4 and (array.shape[1] in IMAGE_CHANNELS or array.shape[3] in IMAGE_CHANNELS):
                return True
        return False

    def pick(self, metric: str, ranks: Sequence[int], *preferred: str) -> str:
        """Choose the float output that a metric reads.

        Args:
            metric: The metric's name, for the error.
            ranks: The numbers of axes that the output may have.
            preferred: Words to look for in its name, the most telling first.

        Returns:
            The name of the output with the earliest of the words, or else of the first that fits.

        Raises:
            InputError: If no float output has one of the ranks.
        """
        names = [name for name, array in self.floats.items() if array.ndim in ranks]
        if not names:
            raise self.unfit(metric, f"a float output with {' or '.join(map(str, ranks))} axes")
        for word in preferred:
            for name in names:
                if mentions(name, word):
                    return name
        return names[0]

    def unfit(self, metric: str, needs: str) -> InputError:
        """Make the error for a metric that cannot apply to this model.

        Args:
            metric: The metric's name.
            needs: What it needs, in words that follow "The metric needs".
        """
        outputs = self.outputs[0]
        shapes = [f"{spec.name!r} {list(outputs[spec.name].shape)}" for spec in self.scored[:_MOST_NAMED]]
        return InputError(
            f"The {metric} metric needs {needs}, and the model gives {', '.join(shapes)}. "
            "Use --metric error, or name your own function."
        )
