"""What is concluded from a job's measurements, as plain values. A report only lays these out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from bitwright.records.score import Score

Stop = Literal["smallest", "float", "memory", "config", "bound", "cliff", "effort"]
"""What can end a search short of its budget. `records.wording.verdict` has a sentence for each."""


@dataclass(frozen=True)
class InputSummary:
    """A layer's input on the calibration data."""

    counts: tuple[int, ...]
    """A histogram in equal bins."""
    histogram_range: tuple[float, float]
    extremes: tuple[float, float]
    clip_points: tuple[float, float]
    """The ends of its fixed 8-bit range."""
    stats: Mapping[str, float]


@dataclass(frozen=True)
class LayerSummary:
    """What is known of a layer, whichever recipe it gets."""

    name: str
    node: str
    graph_file: str | None
    """None if the model has one graph."""
    op: str
    shape: tuple[int, ...]
    float_bytes: int
    is_smoothed: bool
    activations: InputSummary | None


@dataclass(frozen=True)
class QuantizedLayer:
    """A layer of the result."""

    summary: LayerSummary
    recipe: str
    bits: float
    kernel: str
    nbytes: int
    reason: str
    """Why it got that recipe."""


@dataclass(frozen=True)
class FloatPart:
    """A part of the result that is not quantized."""

    reason: str
    nbytes: int
    layers: tuple[str, ...]


@dataclass(frozen=True)
class CheckOutcome:
    """One metric's score on one set of inputs."""

    inputs: str
    is_stress: bool
    metric: str
    outputs: tuple[str, ...]
    budget: float
    score: Score


@dataclass(frozen=True)
class CandidateOutcome:
    """How a plan fared on held-out data."""

    checks: tuple[CheckOutcome, ...]
    """The first is the leading metric's, on the user's own samples."""
    on_unread_tokens: Score | None
    """The leading metric's score on those stress samples, if the plan was scored there."""
    nbytes: int
    estimated_seconds: float | None
    passed: bool
    is_chosen: bool


@dataclass(frozen=True)
class Settlement:
    """What would bring every upper bound within its budget."""

    samples: int
    effort: str
    """The least effort that scores so many held-out samples."""


@dataclass(frozen=True)
class Certainty:
    """How sure it is that the result keeps its budgets."""

    is_confirmed: bool
    samples_needed: int | None
    """The held-out samples that confirm it, unless the effort in use does not score so many."""
    settlement: Settlement | None
    unconfirmed_stress: tuple[str, ...]
    """The kinds of stress samples on which it is not confirmed."""


@dataclass(frozen=True)
class Shortfalls:
    """Where the result, as measured here, falls short of the float model or of the estimate."""

    is_slower: bool
    missed_estimate: float | None
    """The speed-up that was estimated, if the measured one is well under it."""
    mixes_samples: bool
    """Whether a sample's result depends on the others in its batch, and a batch may hold several."""
    peak_ratio: float | None
    """The result's peak memory over the float model's, if it is clearly higher."""


@dataclass(frozen=True)
class RuntimeNeeds:
    """What a runtime needs to load a model."""

    oldest: tuple[int, int]
    """The oldest release that does."""
    opset: int
    ir_version: int


@dataclass(frozen=True)
class DeviceCheck:
    """How a model fared on a device, beside the CPU that stood in for it."""

    name: str
    version: str
    is_emulated: bool
    calls: int
    cpu_error: float
    """How far its outputs on the CPU were from the float model's in those calls, in percent."""
    error: float
    """The same on the device."""
    nodes: int
    on_cpu: Mapping[str, int]
    """The nodes that the device left to the CPU, counted by operator, the commonest first."""
    misplacement: str | None
    """A sentence that says so, if those are most of the work."""

    @property
    def error_ratio(self) -> float:
        return self.error / self.cpu_error


@dataclass(frozen=True)
class Assessment:
    """All that is concluded about a result."""

    layers: tuple[QuantizedLayer, ...]
    candidates: tuple[CandidateOutcome, ...]
    """The safest first."""
    certainty: Certainty
    limiting_check: CheckOutcome | None
    """The check that kept the result from being smaller, if one is near its budget."""
    stopped_by: Stop | None
    """Why the search ended, if it left nearly all of the budget unspent."""
    is_held_to_float: bool
    """Whether a clearly smaller plan would have been heavier or slower than the float model."""
    smaller: float
    left_in_float: tuple[FloatPart, ...]
    faster: float | None
    """None if it was not timed."""
    unpacks: bool
    """Whether narrow weights widen as the result loads."""
    is_batch_invariant: bool
    runtime: RuntimeNeeds
    shortfalls: Shortfalls

    @property
    def chosen(self) -> CandidateOutcome:
        return next(candidate for candidate in self.candidates if candidate.is_chosen)


@dataclass(frozen=True)
class ComparedModels:
    """How model B stands to model A."""

    score: Score
    has_budget: bool
    """Whether the caller asked for B to keep one."""
    failure: str | None
    """Why B does not keep it."""
    nbytes: tuple[int, int]
    smaller: float
    seconds: tuple[float, float] | None
    """None if they were not timed."""
    faster: float | None
    device: DeviceCheck | None


@dataclass(frozen=True)
class Kernel:
    """An operator that the runtime runs."""

    op: str
    domain: str
    compute: str
    """`integer`, `float` (for products only), `lookup`, `conversion` or `other`."""


@dataclass(frozen=True)
class StoredLayer:
    """A layer as a file holds it."""

    name: str
    op: str
    shape: tuple[int, ...]
    element_type: str
    nbytes: int
    is_quantized: bool
    kernel: Kernel | None
    """None if it cannot be traced."""


@dataclass(frozen=True)
class ModelContents:
    """What one graph holds, and how the runtime runs it."""

    is_quantized: bool
    is_by_bitwright: bool
    bytes_by_type: Mapping[str, int]
    """The largest first."""
    layers: tuple[StoredLayer, ...]
    quantized_in_float: tuple[str, ...]
    """The quantized layers whose products run in float."""
    kernel_counts: Mapping[Kernel, int]
    """The most frequent first."""
    load_error: str | None
    """Why the runtime refuses it."""
    quantize_error: str | None
    """Why `quantize` would refuse it, if it is a float model that loads."""
