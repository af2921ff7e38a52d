"""Reads from the environment how many processes a launcher, such as mpiexec or srun, has started."""

import os

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
# Slurm numbers the steps of batch scripts and interactive shells from here up.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def told_to_run_alone() -> bool:
    """Whether the user says that each process has a job of its own, whatever launched it."""
    return bool(_number_in("BITWRIGHT_ALONE"))


def is_under_pmix() -> bool:
    """Whether a PMIx launcher started this process. It need not say how many others it started."""
    return "PMIX_RANK" in os.environ


def _slurm_tasks() -> int:
    # Slurm gives a batch script SLURM_NTASKS too, though it is one process, as is the shell of `srun --pty`.
    if "SLURM_PTY_PORT" in os.environ:
        return 1
    step_tasks = _number_in("SLURM_STEP_NUM_TASKS")
    if step_tasks:
        return step_tasks
    step = _number_in("SLURM_STEP_ID")
    is_ordinary_step = step is not None and step < _SLURM_SPECIAL_STEPS
    if is_ordinary_step or _number_in("SLURM_PROCID"):
        return _number_in("SLURM_NTASKS") or 1
    return 1


def mpi_processes() -> int | None:
    """Count the processes that an MPI launcher or Slurm started.

    Returns:
        Their number, or a lower bound on it. None if there is no launcher, or it does not say.
    """
    stated = max(_number_in(variable) or 0 for variable in _SIZE_VARIABLES)
    if stated:
        return stated
    rank = max(_number_in(variable) or 0 for variable in _RANK_VARIABLES)
    at_least = max(_slurm_tasks(), rank + 1)
    return at_least if at_least > 1 else None


def pytorch_processes() -> int:
    """Count the processes that PyTorch's launcher started. Without that launcher, there is one."""
    if "RANK" not in os.environ:
        return 1
    return _number_in("WORLD_SIZE") or 1
