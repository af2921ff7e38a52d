"""The keys of a report, an analysis, a comparison and an inspection. Each is a plain dict of JSON values.

Drops are in percent, sizes in bytes and times in seconds. None stands for a figure that is not finite or was
not measured. A later release may add keys, so a report that an earlier one stored may lack some. A change to
the meaning of a key raises `version`.
"""

from typing import Annotated, TypedDict

VERSION = 1

PlanContent = dict[str, object]
"""What a plan file holds: its `format`, `version`, `settings` and `layers`."""


# What several of them share


class Heading(TypedDict):
    """What a file is, and what wrote it."""

    format: str
    """`bitwright-report`, `bitwright-analysis`, `bitwright-comparison` or `bitwright-inspection`."""
    version: int
    """The version of that format."""
    bitwright: str
    """The release that wrote it."""


class MetricInfo(TypedDict):
    """The metric that the drop is measured by."""

    name: str
    """As `metric` takes it, or the name of your own function."""
    why: str
    """Why it was picked."""
    description: str
    """What its drop means."""
    readings: list[str]
    """All the metrics that fit the model's task. Each keeps its budget. It is empty for your own function."""


class DataCounts(TypedDict):
    """How much data there was."""

    samples: int
    """The usable samples."""
    skipped: int
    """The samples that could not be read."""


class CriterionResult(TypedDict):
    """One metric with its budget, and what was lost by it."""

    metric: str
    """The metric's name."""
    outputs: list[str]
    """The outputs that it reads."""
    budget: float | None
    """The largest drop allowed, or None if there is no limit."""
    drop: float | None
    """What was lost."""
    upper_bound: float | None
    """The drop's one-sided 90% upper bound, or None if there are too few samples for one."""


class CriterionDetails(CriterionResult):
    """A criterion's result, with its further figures."""

    details: dict[str, float | None]
    """The metric's further figures, by name."""


class Drop(TypedDict):
    """What the leading metric lost on some samples."""

    drop: float | None
    """What was lost."""
    upper_bound: float | None
    """The drop's one-sided 90% upper bound, or None if there are too few samples for one."""
    samples: int
    """How many samples were scored."""


class Accuracy(Drop):
    """What was lost by the leading metric, and by each of the others."""

    details: dict[str, float | None]
    """The further figures of the metrics that read the leading one's outputs, by name."""
    judges: list[CriterionDetails]
    """Every criterion, the leading one first."""


class ProcessorInfo(TypedDict):
    """The processor that the job ran on."""

    name: str
    """Its model name."""
    dot_product: bool | None
    """Whether it has int8 dot-product instructions, or None if that is not known."""


class Timing(TypedDict):
    """How two models were timed, and the outcome."""

    faster: float | None
    """The first model's time over the second's. It is None, as the times are, for a GPU or an NPU."""
    threads: int
    """The threads of each run."""
    decoding: bool
    """Whether a run was one decoding step, after a cache of earlier tokens."""
    steps: int | None
    """The decoding steps that follow the encoding or the prompt in a run, or None without such a loop."""
    input_shapes: dict[str, list[int]]
    """The shapes of the inputs that were timed, by name."""
    processor: ProcessorInfo
    """What they ran on."""


class RuntimeNeeds(TypedDict):
    """What a runtime needs to load a model."""

    oldest: str | None
    """The oldest release of ONNX Runtime that loads it, or None if the installed one does not."""
    opset: int
    """The version of its standard operators."""
    ir_version: int
    """The version of the file format."""


class DeviceCheck(TypedDict):
    """How the saved file fared on the target's GPU or NPU, which ran a few calls beside the CPU."""

    name: str
    """The device."""
    version: str
    """The release of its plug-in for ONNX Runtime."""
    emulated: bool
    """Whether software on the CPU emulated it."""
    calls: int
    """How many it ran."""
    cpu_error: float | None
    """How far the file's outputs on the CPU were from the float model's in those calls, in percent."""
    error: float | None
    """The same on the device. Where it is larger, every drop and bound has been raised to match."""
    nodes: int
    """The graph's, once the runtime has folded its constants."""
    on_cpu: dict[str, int]
    """Those that the device left to the CPU, counted by operator."""


# An analysis


class ModelName(TypedDict):
    """The float model."""

    name: str
    """That of its file, folder or hub repository."""


class ModelInfo(ModelName):
    """The float model, with its size."""

    bytes: int
    """The size of all its files."""
    layers: int
    """How many layers it has."""


class CalibrationCounts(DataCounts):
    """How much data there was, and how much of it gave the statistics."""

    calibration_samples: int
    """The samples that were calibrated on."""


class SearchCounts(CalibrationCounts):
    """How much data there was, and how much of it each stage took."""

    search_samples: int
    """The samples that the search tried its plans on; 0 for a replay."""


class Config(TypedDict):
    """The `AnalysisConfig` that was in force."""

    sensitivity_threshold: float | None
    """Above this sensitivity, a layer's activations stay in float."""
    fp32_threshold: float | None
    """Above this sensitivity, a layer stays in float."""
    aggressive_threshold: float | None
    """Only below this sensitivity may a layer go under 8 bits."""
    max_accuracy_drop_percent: float
    """The budget."""
    efficiency_weights: dict[str, float]
    """How much `accuracy`, `size` and `speed` count when plans are ranked."""
    normalization_factors: dict[str, float]
    """The `max_size_reduction` and `max_speed_improvement`, past which a plan ranks no higher."""


# `class` is a reserved word, so the two keys of that name are declared by a call, each with its meaning.
_ProcessorClass = TypedDict("_ProcessorClass", {"class": Annotated[str, "The class of processor."]})


class CostModel(_ProcessorClass):
    """What speeds are estimated for."""

    source: str
    """Where its figures come from."""


class Setup(Heading):
    """What was asked, and what the job noticed on its way."""

    metric: MetricInfo
    """What the drop is measured by."""
    assumed: dict[str, str]
    """How the data was read, where no option said."""
    warnings: list[str]
    """Every warning of the job: about the model's files, the data, its labels, or a disappointing result."""
    budget: float | None
    """The largest drop allowed by the leading metric, or None if `max_size` alone was given."""
    config: Config
    """The guard rails."""
    settings: dict[str, object]
    """The options that are not about reading data, with `configured` and the `timed_costs` of a file."""
    cost_model: CostModel
    """What speeds are estimated for."""
    fallbacks: list[str]
    """Sentences about what could not be done as usual, and changed the result."""


class FrontPoint(TypedDict):
    """A plan that no other beats on accuracy, size and speed at once."""

    estimated_drop: float | None
    """By the criterion that has used most of its budget, in the leading one's units."""
    estimated_smaller: float
    """The float model's size over this plan's."""
    estimated_faster: float | None
    """The float model's time over this plan's, or None for a GPU or an NPU."""
    chosen: bool
    """Whether it is the result's plan."""
    recipes: dict[str, int]
    """How many layers have each recipe."""
    plan: PlanContent
    """The plan itself."""


class WidthLoss(TypedDict):
    """What storing one layer's weights at one width would lose, with float compute."""

    bits: float
    """The width."""
    sensitivity: float | None
    """The estimated share of the metric that is lost: 0.01 is 1%."""


class Activations(TypedDict):
    """A layer's input on the calibration data, after smoothing."""

    counts: list[int]
    """A histogram of a sample of its values, in equal bins."""
    range: list[float | None]
    """The two ends of that histogram."""
    extremes: list[float | None]
    """The least and the greatest of all its values."""
    clip: list[float | None]
    """The two ends of its fixed 8-bit range."""
    stats: dict[str, float | None]
    """The fields of its `CalibStats`."""


_LayerClass = TypedDict(
    "_LayerClass",
    {"class": Annotated[str | None, "`low`, `moderate`, `high`, `critical` or `pinned`; None for a replay."]},
)


class AnalyzedLayer(_LayerClass):
    """One layer, and how sensitive the model is to it."""

    name: str
    """Its author's name for it, which plans and `keep_float` take."""
    node: str
    """The graph's name for it, which they take too."""
    graph: str | None
    """The file that holds it, where the model has several."""
    op: str
    """Its operator."""
    shape: list[int]
    """Its weight's shape. It is empty for one of attention's own products."""
    bytes_before: int
    """Its weight's size in the float model."""
    smoothed: bool
    """Whether its input's channels are rescaled for integer compute."""
    sensitivity: float | None
    """The share of the metric that is lost when this layer alone runs at 8 bits: 0.01 is 1%."""
    advice: str | None
    """What its class allows; None for a replay."""
    by_width: list[WidthLoss]
    """The loss at each width that it is offered."""
    activations: Activations | None
    """Its input. It is None for tables, and for other weights that are only stored."""


class Analysis(Setup):
    """What `analyze` returns."""

    model: ModelInfo
    """The float model."""
    data: SearchCounts
    """The samples."""
    front: list[FrontPoint]
    """The estimated trade-off between accuracy, size and speed."""
    layers: list[AnalyzedLayer]
    """In graph order."""


# A report


class QuantizedLayer(AnalyzedLayer):
    """One layer, with the recipe that it got."""

    recipe: str
    """How it is stored and computed, such as `4bit-static`."""
    bits: float
    """The width of its weights. For a vocabulary this may be a mean, with a fraction."""
    kernel: str
    """The kernel that computes it."""
    bytes_after: int
    """Its weight's size in the result, with its scales and the nodes that unpack it."""
    reason: str
    """Why it got that recipe."""


class SettledBy(TypedDict):
    """What would bring the upper bound within the budget."""

    samples: int
    """About how many held-out samples it takes."""
    effort: str
    """The least effort that scores so many."""


class LimitingCheck(TypedDict):
    """The check that kept the result from being smaller."""

    metric: str
    """Its metric."""
    inputs: str
    """`held-out samples`, or a kind of stress samples."""
    is_stress: bool
    """Whether those are stress samples."""


class VerifiedAccuracy(Accuracy):
    """What the result lost on held-out data, and how sure that is."""

    bound_within_budget: bool
    """Whether the result is confirmed: every upper bound keeps its budget, on the stress samples too."""
    samples_needed: int | None
    """The held-out samples that confirm it, or None if the effort in use does not score so many."""
    settled_by: SettledBy | None
    """What would confirm it, if it is not confirmed and some effort would do."""
    unconfirmed_on: list[str]
    """The kinds of stress samples on which it is not confirmed."""
    limited_by: LimitingCheck | None
    """The check that limited the size, or None if none is near its budget."""
    stopped_by: str | None
    """Why the search ended, if under a tenth of every budget is spent: `smallest`, `float`, `memory`,
    `config`, `bound`, `cliff` or `effort`."""
    held_to_float: bool
    """Whether a clearly smaller plan was passed over, as heavier or slower than the float model."""


class LeftInFloat(TypedDict):
    """A part of the result that is not quantized."""

    reason: str
    """Why it is not."""
    bytes: int
    """Its size."""
    layers: list[str]
    """Its layers' names. It is empty for what lies outside the layers."""


class Size(TypedDict):
    """The size of the result beside the float model's."""

    float_bytes: int
    """Of the float model's files."""
    bytes: int
    """Of the result's files."""
    smaller: float
    """The first over the second."""
    left_in_float: list[LeftInFloat]
    """What was not quantized, by its reason."""


class SearchTrial(TypedDict):
    """A plan that the search ran on its own samples."""

    drop: float | None
    """By the criterion that has used most of its budget, in the leading one's units."""
    bytes: int
    """Its size."""


class Check(CriterionResult):
    """One criterion's result on one set of inputs."""

    carried_over: bool
    """Whether it is estimated from the held-out drop, and from how much more the outputs moved here."""


class StressCheck(Check):
    """One criterion's result on one kind of stress samples."""

    inputs: str
    """The kind of stress samples."""


class Candidate(TypedDict):
    """A plan that was verified on held-out data."""

    drop: float | None
    """What the leading metric lost."""
    upper_bound: float | None
    """That drop's upper bound."""
    judges: list[Check]
    """Each criterion on the held-out samples."""
    stress: list[StressCheck]
    """Each criterion on each kind of stress samples, unless the held-out samples ruled the plan out."""
    rare_tokens: Drop | None
    """What the leading metric lost on unread tokens, if the plan was scored on those."""
    bytes: int
    """Its size."""
    seconds: float | None
    """The search's estimate of its latency."""
    passed: bool
    """Whether it is confirmed, or is the result."""
    chosen: bool
    """Whether it is the result."""


class TokenRates(TypedDict):
    """The tokens a second of a chat model."""

    float_reading: float
    """At which the float model reads a prompt."""
    reading: float
    """At which the result does."""
    float_writing: float
    """At which the float model writes, after that prompt."""
    writing: float
    """At which the result does."""


class Replies(TypedDict):
    """What both chat models write for a prompt of bitwright's own, by greedy search."""

    prompt: str
    """The user's message."""
    in_float: str
    """The float model's reply."""
    quantized: str
    """The result's."""


class Speed(Timing):
    """The speed of the result beside the float model's, from runs taken in turn."""

    float_seconds: float | None
    """The float model's median time."""
    seconds: float | None
    """The result's median time."""
    rewritten_seconds: float | None
    """The float model's after the exact rewrites alone. It is None over 1 GB, and at quick effort."""
    tokens_per_second: TokenRates | None
    """Of a chat model. Its times are those of one prompt, plus `steps` times those of one step."""


class Footprint(TypedDict):
    """What loading one model costs a fresh process."""

    load_seconds: float | None
    """The time to load it."""
    memory_bytes: int | None
    """The resident memory that loading adds."""
    trimmed_bytes: int | None
    """What is left of that after glibc's `malloc_trim`."""
    peak_bytes: int | None
    """The most that loading and one run took."""


class Loading(TypedDict):
    """What loading each model costs."""

    float: Footprint
    """The float model."""
    quantized: Footprint
    """The result."""
    unpacks: bool
    """Whether weights under 8 bits widen as the result loads."""


class VerifiedRuntime(RuntimeNeeds):
    """The runtimes that load the result."""

    name: str
    """The runtime that it was verified in: `ONNX Runtime` or `OpenVINO`."""
    verified_with: str
    """That runtime's release."""
    device: DeviceCheck | None
    """The check on the target's GPU or NPU, if it has one."""


class InputSet(TypedDict):
    """One set of inputs that the result was checked on."""

    name: str
    """`held-out samples`, or a kind of stress samples."""
    samples: int
    """How many there are."""
    batch_size: int
    """The samples in the largest batch."""
    lengths: list[int] | None
    """The least and the greatest length, if the samples are sequences."""
    unit: str
    """What those lengths count: `tokens` or `steps`."""
    vocabulary: float | None
    """The share of the vocabulary that they read, if the model has one."""
    judges: list[Check]
    """Each criterion on them."""


class Coverage(TypedDict):
    """The inputs that the result was checked on."""

    inputs: list[InputSet]
    """The held-out samples, and then each kind of stress samples."""
    any_batch: bool
    """Whether a sample's result is independent of the others in its batch."""
    empty_inputs: list[str]
    """The kinds of empty input that the result was seen to take."""


class Report(Setup):
    """`Result.report`, which is also `OUT.report.json` and what `quantize --json` prints."""

    model: ModelInfo
    """The float model."""
    data: SearchCounts
    """The samples."""
    front: list[FrontPoint]
    """The estimated trade-off between accuracy, size and speed. It is empty for a replay."""
    layers: list[QuantizedLayer]
    """In graph order."""
    passed: bool
    """True, since there is a result."""
    accuracy: VerifiedAccuracy
    """What the result lost on held-out data."""
    size: Size
    """Its size."""
    recipes: dict[str, int]
    """How many layers have each recipe."""
    trials: list[SearchTrial]
    """The plans that the search ran."""
    ladder: list[Candidate]
    """The candidates that were verified, the safest first."""
    speed: Speed
    """Its speed."""
    loading: Loading
    """Its load time and memory."""
    runtime: VerifiedRuntime
    """The runtimes that load it."""
    plan: PlanContent
    """The content of `OUT.plan.json`, so that `plan` takes a report too."""
    coverage: Coverage
    """The inputs that it was checked on."""
    replies: list[Replies]
    """A few of a chat model's, beside the float model's."""


class Refusal(Setup):
    """`BudgetError.report`, which is also what `quantize --json` prints when it exits with 1."""

    model: ModelName
    """The float model."""
    data: CalibrationCounts
    """The samples."""
    passed: bool
    """False, since there is no result."""
    failure: str
    """The error's message."""
    closest: float | None
    """The best figure that a plan reached: a drop, or bytes if a limit on bytes was missed."""
    accuracy: Accuracy | None
    """What the safest candidate lost, if one was verified."""
    ladder: list[Candidate]
    """The candidates that were verified, the safest first."""


# A comparison


class ModelNames(TypedDict):
    """The two models."""

    a: str
    """The reference's name."""
    b: str
    """The name of the model that is measured."""


class ComparedSize(TypedDict):
    """The sizes of the two models."""

    a_bytes: int
    """Of A's files."""
    b_bytes: int
    """Of B's files."""
    smaller: float
    """The first over the second."""


class ComparedAccuracy(Accuracy):
    """What B loses against A."""

    failure: str | None
    """Why B's outputs cannot be scored, if they cannot."""


class ComparedSpeed(Timing):
    """The speeds of the two models, from runs taken in turn."""

    a_seconds: float | None
    """A's median time."""
    b_seconds: float | None
    """B's median time."""
    runtime: str
    """The release of the runtime that ran them."""


class OutputNoise(TypedDict):
    """How far one output of B is from A's."""

    name: str
    """The output's name."""
    snr_db: float | None
    """Its signal-to-noise ratio, with nothing fitted, from the files as they are."""


class TensorNoise(TypedDict):
    """How far one tensor of B is from A's. A ratio of 100 means equal, and None that B's is not finite."""

    name: str
    """Its name in A."""
    node: str
    """The node of A that computes it."""
    op: str
    """That node's operator."""
    match: str
    """Its name in B."""
    snr_db: float | None
    """Its signal-to-noise ratio, once each channel of B has its best factor and offset."""
    raw_snr_db: float | None
    """Its signal-to-noise ratio, with nothing fitted."""
    fall_db: float
    """The jump: how far it lies under the worst of the tensors that it is computed from."""


class Divergence(TypedDict):
    """Where the two models part ways."""

    samples: int
    """The samples that were probed."""
    sought: int
    """How many of A's tensors were sought in B."""
    first: str | None
    """The name of the first tensor that differs, if any does."""
    largest_jumps: list[str]
    """The names of the tensors that fall furthest, the largest fall first."""
    outputs: list[OutputNoise]
    """The float outputs."""
    tensors: list[TensorNoise]
    """The tensors that both models compute, in A's order."""


class Comparison(Heading):
    """What `compare` returns."""

    metric: MetricInfo
    """What the drop is measured by."""
    data: DataCounts
    """The samples."""
    assumed: dict[str, str]
    """How the data was read, where no option said."""
    warnings: list[str]
    """What to know before trusting the figures."""
    models: ModelNames
    """The two models."""
    size: ComparedSize
    """Their sizes."""
    accuracy: ComparedAccuracy
    """What B loses."""
    speed: ComparedSpeed
    """Their speeds."""
    runtime: str
    """The runtime that ran B: `ONNX Runtime` or `OpenVINO`. A is scored in the first."""
    device: DeviceCheck | None
    """The check of B on the target's GPU or NPU, if it has one."""
    divergence: Divergence
    """Where they part ways, in ONNX Runtime."""
    budget: float | None
    """The leading metric's budget. It is None unless `max_drop`, `max_error` or `strict` was given."""
    passed: bool | None
    """Whether B keeps every budget, or None if there is none."""
    failure: str | None
    """Why B does not pass, if it does not."""


# An inspection


class InspectedModel(ModelName):
    """The model's files."""

    bytes: int
    """The size of them all."""
    files: int
    """How many there are, with those of external data."""
    producer: str
    """The program that the file says wrote it."""
    quantized: bool
    """Whether it is quantized."""
    by_bitwright: bool
    """Whether bitwright quantized it."""


class Port(TypedDict):
    """An input or an output."""

    name: str
    """Its name."""
    type: str
    """Its element type, as NumPy names it, or `string`."""
    shape: list[int | str | None] | None
    """Each axis's length, its name, or None. It is None as a whole if the model states no shape."""


class InspectedRuntime(RuntimeNeeds):
    """The runtimes that load the model, and the one that picked its kernels."""

    inspected_with: str
    """The installed release of ONNX Runtime."""
    processor: ProcessorInfo
    """The processor that the kernels were picked for."""


class InspectedLayer(TypedDict):
    """One layer. In a quantized model, that is a node that reads weights."""

    name: str
    """In a float model, the name that plans and `keep_float` take."""
    op: str
    """Its operator."""
    shape: list[int]
    """That of its stored weights, or of their codes."""
    type: str
    """The element type of those."""
    bytes: int
    """Their size. In a quantized model this includes scales and biases."""
    quantized: bool
    """Whether its weights are quantized."""
    kernel: str | None
    """The operator that runs it in the optimized graph, or None if it cannot be traced."""
    compute: str | None
    """That kernel's `compute`."""


class KernelCount(TypedDict):
    """One operator of the optimized graph."""

    op: str
    """Its name."""
    domain: str
    """Its domain."""
    compute: str
    """`integer`, `float` (for products and convolutions), `lookup`, `conversion` or `other`."""
    count: int
    """How many nodes it has."""


class Inspection(Heading):
    """What `inspect` returns."""

    model: InspectedModel
    """The model's files."""
    inputs: list[Port]
    """The inputs that it must be given."""
    outputs: list[Port]
    """Its tensor outputs."""
    runtime: InspectedRuntime
    """The runtimes that load it."""
    bytes_by_type: dict[str, int]
    """The size of the stored tensors of each type, the largest first."""
    layers: list[InspectedLayer]
    """In graph order."""
    kernels: list[KernelCount]
    """The operators that the runtime runs, the most frequent first."""
    quantized_in_float: list[str]
    """The names of the quantized layers whose products run in float."""
    warnings: list[str]
    """Why the runtime or `quantize` would refuse the model."""


class CalibrationSummary(TypedDict):
    """What `calibrate` returns."""

    samples: int
    """The samples that the statistics cover, with those of any merged files."""
    tensors: int
    """The tensors that they cover."""
