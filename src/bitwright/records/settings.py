"""What the user asked for, checked once."""

import re
from dataclasses import dataclass
from numbers import Integral

from bitwright.records.shapes import parse_shape
from bitwright.support.errors import InputError

# A sample of text counts as this many tokens, where a stage takes texts by their tokens. Set by hand.
_TOKENS_PER_SAMPLE = 16
# A trial plan is scored on this many times the tokens of a probe. Set by hand.
_SEARCH_TOKENS_PER_PROBE_TOKEN = 3


@dataclass(frozen=True)
class Effort:
    """How much work each stage may do.

    Work is in billions of multiply-adds. Counting operations and not seconds keeps a result independent of
    the machine's load.
    """

    calibration: float
    """The work of gathering the statistics."""
    probes: float
    """The work of measuring all layers' sensitivities."""
    search: float
    """The work of scoring one trial plan."""
    verification: float
    """The work of scoring one candidate on held-out data."""
    probe_samples: int
    """The samples that are usually enough to measure a layer's sensitivity."""
    corrections: int
    """The trial plans that may correct the search's estimates, unless none passes near the budget."""
    trust: float
    """From a trial within this factor of the budget, the last step is taken without another."""
    refit: float = 0
    """The work of fitting each layer to the errors of those before it. With 0 that is not done."""

    @property
    def probe_tokens(self) -> int:
        """The tokens that are enough for a probe."""
        return _TOKENS_PER_SAMPLE * self.probe_samples

    @property
    def search_tokens(self) -> int:
        """The tokens that are enough for a trial plan."""
        return _SEARCH_TOKENS_PER_PROBE_TOKEN * self.probe_tokens


# Set by hand so that the models in benchmarks/models.py take a few minutes on two cores at `normal`.
EFFORTS = {
    "quick": Effort(
        calibration=200, probes=500, search=200, verification=300, probe_samples=16, corrections=2, trust=2.5
    ),
    "normal": Effort(
        calibration=1500,
        probes=5000,
        search=1400,
        verification=3000,
        probe_samples=32,
        corrections=3,
        trust=1.3,
    ),
    "thorough": Effort(
        calibration=6000,
        probes=25000,
        search=6000,
        verification=20000,
        probe_samples=128,
        corrections=7,
        trust=1.1,
        refit=1500,
    ),
}
CHOICES = {
    "prefer": ("balanced", "size", "speed"),
    "effort": tuple(EFFORTS),
    "cpu": ("any", "vnni"),
}
OLDEST_RUNTIME = (1, 15)

# These limits only catch slips.
_MOST_BATCH_SIZE = 65536
_MOST_THREADS = 1024
_MOST_SEED = 2**63 - 1

_SIZE = re.compile(r"(?P<number>\d{1,15}(?:\.\d+)?) *(?P<prefix>[kmg]i?)?b?")
_PREFIXES = {None: 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_VERSION = re.compile(r"v?(?P<major>\d{1,4})\.(?P<minor>\d{1,4})(\.\d+)?")


def parse_size(size: int | str) -> int:
    """Read a count of bytes from a number, or from text such as '25MB' or '1.5 GiB'.

    Raises:
        InputError: If it is neither, or is under one byte.
    """
    match = _SIZE.fullmatch(str(size).strip().lower().replace("_", ""))
    if match:
        count = int(float(match["number"]) * _PREFIXES[match["prefix"]])
        if count >= 1:
            return count
    raise InputError(f"The size {size!r} cannot be read. Give bytes, or a size such as 25MB or 1.5GiB.")


def parse_runtime(version: str) -> tuple[int, int]:
    """Read a release of ONNX Runtime, such as '1.17' or 'v1.17.3', as its major and minor numbers.

    Raises:
        InputError: If it cannot be read, or is older than `OLDEST_RUNTIME`.
    """
    match = _VERSION.fullmatch(str(version).strip())
    if match:
        release = (int(match["major"]), int(match["minor"]))
        if release >= OLDEST_RUNTIME:
            return release
    oldest = ".".join(map(str, OLDEST_RUNTIME))
    raise InputError(f"The runtime {version!r} is not supported. Give a version from {oldest} on.")


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most}.")


@dataclass(frozen=True)
class Settings:
    """The options that are not about reading data. `jobs.keywords` says what each means.

    Raises:
        InputError: If one has the wrong type, or is out of its range.
    """

    prefer: str = "balanced"
    effort: str = "normal"
    cpu: str = "any"
    target: str = "onnxruntime"
    runtime: tuple[int, int] | None = None
    max_size: int | None = None
    keep_float: tuple[str, ...] = ()
    batch_size: int = 1
    threads: int = 1
    seed: int = 0
    strict: bool = False
    max_memory: int | None = None
    tune_for: str | None = None
    stress: bool = True
    shape: tuple[str, ...] = ()
    configured: bool = False
    """Whether the caller gave a config, whose efficiency then ranks the plans. It is no option."""
    timed_costs: tuple[tuple[str, float], ...] = ()
    """Each kind of work with its nanoseconds, if `tune_for` named a file. That is then the file's class."""

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            value = getattr(self, name)
            if value not in allowed:
                raise InputError(f"{name} is {value!r}. Use one of: {', '.join(allowed)}.")
        for name in ("strict", "stress"):
            value = getattr(self, name)
            if not isinstance(value, bool):
                raise InputError(f"{name} is {value!r}. Give true or false.")
        for shape in self.shape:
            parse_shape(shape)
        _check_count("The batch size", self.batch_size, 1, _MOST_BATCH_SIZE)
        _check_count("The thread count", self.threads, 1, _MOST_THREADS)
        _check_count("The seed", self.seed, 0, _MOST_SEED)

    @property
    def work(self) -> Effort:
        """What the `effort` pays for."""
        return EFFORTS[self.effort]
