"""What the user asked for, checked once."""

import re
from dataclasses import dataclass
from numbers import Integral

from bitwright.support.errors import InputError


@dataclass(frozen=True)
class Effort:
    """How much work each stage may do, in billions of multiply-adds, and the most samples it takes.

    Counting operations and not seconds keeps a result independent of the machine's load.
    """

    calibration: float
    probes: float
    search: float
    verification: float
    probe_samples: int
    corrections: int
    trust: float
    """From a trial within this factor of the budget, the last step is taken without another."""
    refit: float = 0

    @property
    def probe_tokens(self) -> int:
        return 16 * self.probe_samples

    @property
    def search_tokens(self) -> int:
        return 3 * self.probe_tokens


# Set by hand so that the models in benchmarks/models.py take a few minutes on two cores at `normal`.
EFFORTS = {
    "quick": Effort(200, 500, 200, 300, 16, 2, 2.5),
    "normal": Effort(1500, 5000, 1400, 3000, 32, 3, 1.3),
    "thorough": Effort(6000, 25000, 6000, 20000, 128, 7, 1.1, 1500),
}
CHOICES = {
    "prefer": ("balanced", "size", "speed"),
    "effort": tuple(EFFORTS),
    "cpu": ("any", "vnni"),
}
OLDEST_RUNTIME = (1, 15)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as '25MB' or '1.5 GiB'."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmg]i?)?b?", str(size).strip().lower().replace("_", ""))
    if not match or (count := int(float(match[1]) * _UNITS[match[2] or ""])) < 1:
        raise InputError(f"The size {size!r} cannot be read. Give bytes, or a size such as 25MB or 1.5GiB.")
    return count


def parse_runtime(version: str) -> tuple[int, int]:
    match = re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(\.\d+)?", str(version).strip())
    if not match or (found := (int(match[1]), int(match[2]))) < OLDEST_RUNTIME:
        oldest = ".".join(map(str, OLDEST_RUNTIME))
        raise InputError(f"The runtime {version!r} is not supported. Give a version from {oldest} on.")
    return found


def check_count(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most}.")


@dataclass(frozen=True)
class Settings:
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
    configured: bool = False
    """Whether the caller gave a config, whose efficiency then ranks the plans. It is no option."""

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise InputError(f"{name} is {getattr(self, name)!r}. Use one of: {', '.join(allowed)}.")
        for name in ("strict", "stress"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is {getattr(self, name)!r}. Give true or false.")
        check_count("The batch size", self.batch_size, 1, 65536)
        check_count("The thread count", self.threads, 1, 1024)
        check_count("The seed", self.seed, 0, 2**63 - 1)

    @property
    def work(self) -> Effort:
        return EFFORTS[self.effort]
