"""The type of whatever comes from the optional libraries."""

from typing import Any, TypeAlias

TorchObject: TypeAlias = Any
"""A module, tensor, config or other object of torch or transformers, which the type checker runs without."""
