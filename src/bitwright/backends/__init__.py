"""The runtimes that open, run and time a model. No other package imports one."""

from bitwright.backends.base import Backend, Footprint, Mode, Node, RunError, Session, outputs_if_accepted
from bitwright.backends.catalog import REFERENCE

__all__ = ["REFERENCE", "Backend", "Footprint", "Mode", "Node", "RunError", "Session", "outputs_if_accepted"]
