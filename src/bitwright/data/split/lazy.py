"""Sequences of batches that are loaded each time they are asked for, so that memory holds only one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, overload

from bitwright.records import Batch

Key = TypeVar("Key")


@dataclass(frozen=True, eq=False)
class LazyBatches(Sequence[Batch], Generic[Key]):
    """One batch for each key. Slicing loads nothing."""

    keys: Sequence[Key]
    load: Callable[[Key], Batch]

    def __len__(self) -> int:
        return len(self.keys)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Batch]: ...

    def __getitem__(self, index: int | slice) -> Batch | Sequence[Batch]:
        if isinstance(index, slice):
            return LazyBatches(self.keys[index], self.load)
        return self.load(self.keys[index])


def changed(batches: Sequence[Batch], change: Callable[[Batch], Batch]) -> Sequence[Batch]:
    """Return the batches with `change` applied to each as it is loaded."""
    return LazyBatches(range(len(batches)), lambda place: change(batches[place]))


def picked(batches: Sequence[Batch], places: Sequence[int]) -> Sequence[Batch]:
    """Return the batches at these places, without loading them."""
    return LazyBatches(list(places), lambda place: batches[place])


def joined(first: Sequence[Batch], second: Sequence[Batch]) -> Sequence[Batch]:
    """Return one sequence of batches followed by another, without loading them."""

    def load(place: int) -> Batch:
        if place < len(first):
            return first[place]
        return second[place - len(first)]

    return LazyBatches(range(len(first) + len(second)), load)
