"""Makes up names for what is added to a graph, and remembers what each stands for in the user's file."""

import itertools
from collections.abc import Iterable


class Namer:
    """The source of one graph's new names.

    A made-up name such as `q12` changes with each node that an earlier pass adds, so no layer may go by one.
    A pass that puts a weight or a product's result under a new name therefore calls `hand_on`.
    """

    def __init__(self, taken: Iterable[str | None]) -> None:
        """Start on a graph whose nodes and tensors have the `taken` names."""
        self._taken = set(taken)
        self._numbers = itertools.count()
        self._made_up: set[str] = set()
        self._origins: dict[str, str] = {}

    def fresh(self) -> str:
        """Make up a name that no node or tensor has."""
        while True:
            name = f"q{next(self._numbers)}"
            if name not in self._taken:
                self._made_up.add(name)
                return name

    def disown(self, names: Iterable[str]) -> None:
        """Note names in the graph that a library made up, and that the user's file does not have."""
        self._made_up.update(names)

    def is_made_up(self, name: str) -> bool:
        """Tell whether a name came from here or was disowned."""
        return name in self._made_up

    def hand_on(self, source: str, heir: str) -> None:
        """Note that the tensor `heir` takes the place of `source`, or is computed mainly from it."""
        if self.is_made_up(heir):
            self._origins.setdefault(heir, self.origin(source))

    def origin(self, name: str) -> str:
        """Return the name in the user's file that a tensor stands for, or "" if none was handed on."""
        if self.is_made_up(name):
            return self._origins.get(name, "")
        return name
