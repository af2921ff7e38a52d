"""The use of a model that its speed is estimated and measured for."""

from collections.abc import Mapping
from dataclasses import dataclass

from bitwright.model.drivers.base import Call, Loop, Role
from bitwright.records import Tensors

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Scenario:
    call: Call
    shapes: Shapes
    """Of the layers' inputs and outputs in that call, by tensor name."""
    loops: tuple[Loop, ...] = ()

    @property
    def decodes(self) -> bool:
        """Whether weights are read again for each token, so that memory sets the speed and not arithmetic."""
        return self.call.is_cached_step or bool(self.loops)

    @property
    def prompt_loop(self) -> Loop | None:
        """The loop that writes a reply, if the call reads a prompt."""
        return next((loop for loop in self.loops if loop.prompt_tokens), None)

    def feeds_of(self, role: Role) -> Tensors:
        """Typical inputs of one graph in use."""
        for loop in self.loops:
            if loop.role == role:
                return loop.feeds
        return self.call.inputs
