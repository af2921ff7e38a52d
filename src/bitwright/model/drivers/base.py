"""What every driver can answer.

A driver runs a model in two ways.

- **In use**, as the user's program will: with its loops and caches. Saved plans are verified and timed so.
- **Teacher-forced**: each graph runs once, in order, on the decisions that the float model made, such as the
  tokens that it wrote. Two models' outputs then line up, so calibration, probes and trial plans go this way.

For a model that is called once, the two are the same.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import onnx
import onnx_ir as ir

from bitwright.backends import Session
from bitwright.data.batches import timing_inputs
from bitwright.data.stress.lengths import LongInputs
from bitwright.graph.load import Loaded, load
from bitwright.graph.passes.noise import draws_random_numbers, freeze
from bitwright.model.running import Results, run_all
from bitwright.records import Array, Batch, DataOptions, Run, Signature, StatePairs, Tensors
from bitwright.records.chat import Replies
from bitwright.support.scratch import Scratch


@dataclass(frozen=True)
class Role:
    """The part that one graph plays in a model."""

    stem: str
    """Of its file in a result."""
    name: str = ""
    """Leads the names of its layers, where the model has several graphs: `encoder/...`."""
    repeats: bool = False
    """Whether it runs in a loop."""

    @property
    def prefix(self) -> str:
        """Leads the names of its tensors, to keep them apart from other graphs'. Calibrations hold it."""
        return f"{self.name[0]}/" if self.name else ""


ONLY_GRAPH = Role("model")


@dataclass(frozen=True, eq=False)
class Call:
    """Inputs that a model's latency may be measured on."""

    inputs: Tensors
    is_cached_step: bool = False
    """Whether they are one new token after a cache of earlier ones."""
    traced: Tensors | None = None
    """What stands in for them in the teacher-forced pass, if they take a branch that it lacks."""


@dataclass(frozen=True, eq=False)
class Loop:
    """A graph that runs again and again within one call."""

    role: Role
    feeds: Tensors
    """Those of a typical step."""
    steps: int
    rows: int
    """The rows that each of its layers multiplies in a step."""
    prompt_tokens: int = 0
    """If the call itself is a pass of the same layers over a prompt, which the steps add to: its tokens."""


class Driver:
    """Runs a model's graphs. This base calls one graph once for each batch."""

    roles: ClassVar[tuple[Role, ...]] = (ONLY_GRAPH,)
    """In the order that the graphs run. The first takes the user's data."""
    adds_inputs: ClassVar[bool] = False
    """Whether the teacher-forced pass takes the float model's decisions beside the user's data."""
    writes_tokens: ClassVar[bool] = False
    """Whether those are tokens, which it writes one by one in a loop."""
    gives_durations: ClassVar[bool] = False
    """Whether they are the lengths of phonemes, so that the layers which predict those may change."""
    decides_together: ClassVar[int] = 1
    """How many batches `decide` is best given."""
    most_checked: ClassVar[int | None] = None
    """The most batches to verify on, if deciding takes far longer than their multiply-adds suggest."""
    long_inputs: ClassVar[type[LongInputs]] = LongInputs
    """What makes its long stress samples."""
    state: StatePairs = ()
    """The outputs that each batch hands to the next. With any, batches cannot be shuffled or split."""

    def __init__(self, graphs: Sequence[Loaded], options: DataOptions) -> None:
        self.graphs = tuple(graphs)
        self.options = options
        """What the data is read with. A driver may narrow the user's options."""

    # Finding and loading the graphs

    @classmethod
    def find(cls, files: Sequence[str]) -> list[str]:
        """Pick the files of such a model out of a folder's, if it has several graphs and they are there.

        Those that are not ONNX, such as a list of tokens, are fetched with the graphs and copied to a result.

        Raises:
            InputError: If the folder plainly holds such a model, but a part is missing or there are several.
        """
        return []

    @classmethod
    def load_graphs(cls, paths: Sequence[Path], scratch: Scratch) -> list[Loaded]:
        """Load the ONNX files that `find` picked, as one graph for each role.

        Raises:
            InputError: If they do not make one model.
        """
        return [load(path, scratch) for path in paths]

    @classmethod
    def suits(cls, signature: Signature, batch: Batch, options: DataOptions) -> bool:
        """Whether it is the driver for graphs in its roles, with data such as this batch."""
        return True

    @property
    def data_signature(self) -> Signature:
        """The inputs that the user's data fills."""
        return self.graphs[0].signature

    @property
    def signature(self) -> Signature:
        """The inputs and outputs of the teacher-forced pass."""
        return self.data_signature

    def as_fed(self, batch: Batch) -> Batch:
        """Turn a batch of the user's into what the model is fed, before any stage sees it.

        Raises:
            InputError: If its inputs contradict each other.
        """
        return batch

    def most_typical(self, batches: Sequence[Batch]) -> int:
        """The place of the batch whose work stands for all. The first will do, if batches are of a size."""
        return 0

    # The teacher-forced pass

    def results(self, role: Role) -> Mapping[str, str] | None:
        """From the outputs of a graph that the pass needs to their names there. None is all, as they are."""
        return None

    def adapt_forced_pass(self, role: Role, model: ir.Model, scratch: Scratch) -> None:
        """Change in place a graph cut down to its `results`. Its layers' tensors keep their names."""

    def feeds(self, role: Role, tensors: Tensors) -> Tensors:
        """A graph's inputs by its own names, from a batch's inputs and the earlier graphs' results."""
        return tensors

    def announce(self) -> None:
        """Tell the user what is assumed about the model's use, and what will not be checked."""

    def decide(self, sessions: Sequence[Session], batches: Sequence[Batch]) -> list[Array]:
        """Run the float model in use, and return each sample's decisions, [steps]. See `adds_inputs`."""
        raise NotImplementedError

    def needs_decisions(self, batch: Batch) -> bool:
        """Whether the teacher-forced pass lacks something in this batch. Held-out ones get them anyway."""
        return self.adds_inputs

    def with_decisions(self, batch: Batch, decisions: Sequence[Array]) -> Batch:
        """The batch, with each sample's decisions among its inputs. See `adds_inputs`."""
        raise NotImplementedError

    # In use

    def runs_as_saved(self, original: onnx.ModelProto) -> bool:
        """Whether `as_checked` leaves one of the user's graphs as it is, and so its quantized file too."""
        return not self.gives_durations and not draws_random_numbers(original)

    def as_checked(self, graph: onnx.ModelProto, scratch: Scratch) -> onnx.ModelProto:
        """A saved graph as `decide` and `in_use` run it: with fixed noise for any random draws."""
        return freeze(graph, scratch)

    def in_use(self, sessions: Sequence[Session]) -> Run:
        """The model as it is verified: a function from a batch's inputs to all that its metric reads."""
        return sessions[0]

    def run_batches(self, run: Run, batches: Iterable[Batch]) -> Results:
        """Yield each batch with its outputs, in order. `run` is the model in use, or teacher-forced."""
        return run_all(run, batches, self.state)

    def self_contained(self, load: Callable[[], Run], batches: Sequence[Batch]) -> Sequence[Batch]:
        """The batches with all that each needs to run alone. `load` gives the float model."""
        return batches

    def call_to_time(self, signature: Signature, batch: Batch, batch_size: int) -> Call:
        """Make a typical call of `batch_size` samples from a batch of the user's."""
        return Call(timing_inputs(signature, batch, batch_size))

    def loops(self, sessions: Sequence[Session], inputs: Tensors, decisions: int) -> tuple[Loop, ...]:
        """What repeats in a call on these inputs, if a typical sample has so many decisions."""
        return ()

    def timed(
        self, sessions: Sequence[Session], inputs: Tensors, loops: Sequence[Loop]
    ) -> Callable[[], object]:
        """One call to time, which takes the same steps whatever the model decides."""
        return lambda: sessions[0](inputs)

    def show(self, sessions: Sequence[Session]) -> dict[str, str]:
        """What the model writes for a few prompts of the driver's own, by the prompts, for the report."""
        return {}

    def replies(self, in_float: Sequence[Session], quantized: Sequence[Session]) -> tuple[Replies, ...]:
        """What both models `show`, side by side."""
        float_replies = self.show(in_float)
        replies = self.show(quantized)
        return tuple(Replies(prompt, float_replies[prompt], reply) for prompt, reply in replies.items())
