"""Use `graph.serialized` in place of this."""

from bitwright.graph.serialized import all_tensors as all_tensors
