"""What stands in for the timing, where the CPU only stands in for the target's device."""

from bitwright.backends import Backend, Footprint
from bitwright.model.prepared import Prepared
from bitwright.recipes.costs import Benchmark, Verified
from bitwright.records import Settings
from bitwright.records.chat import Replies


def untimed(verified: Verified, prepared: Prepared, backend: Backend, settings: Settings) -> Benchmark:
    """Give no time and no memory, but the replies that a model which writes shows in the report."""
    driver = prepared.driver
    replies: tuple[Replies, ...] = ()
    if driver.writes_tokens:
        model = prepared.model
        in_float = [backend.load(graph.proto, prepared.scratch, model.mode) for graph in model.graphs]
        replies = driver.replies(in_float, [backend.open(path) for path in verified.paths])
    return Benchmark(None, None, None, Footprint(), Footprint(), settings.threads, replies=replies)
