"""Undoes what running a PyTorch model does to it."""

from bitwright.sources.export.torch_types import TorchObject


class ModuleState:
    """A model's submodules and attributes as they are now. No tensor is copied.

    Some models change as they run: BigBird swaps its attention for good once it has seen a short text.
    """

    def __init__(self, model: TorchObject) -> None:
        self._saved: list[tuple[dict[str, object], dict[str, object]]] = []
        for module in model.modules():
            attributes = vars(module)
            # A module keeps its children, weights and hooks in dicts of its own.
            registries = [value for value in attributes.values() if isinstance(value, dict)]
            for table in (attributes, *registries):
                self._saved.append((table, dict(table)))

    def restore(self) -> None:
        """Put everything back, in the same dicts, which handles to hooks refer to."""
        for table, saved in self._saved:
            for key in table.keys() - saved.keys():
                del table[key]
            for key, value in saved.items():
                if key not in table or table[key] is not value:
                    table[key] = value
