"""One run of the prepared model: does it still compute the same, and how much work is each layer?"""

import math
from collections.abc import Mapping

import numpy as np

from bitwright.graph.editor import Editor
from bitwright.graph.noise import freeze
from bitwright.graph.prepare import Prepared
from bitwright.records.batch import Tensors
from bitwright.runtime.session import Session

Shapes = Mapping[str, tuple[int, ...]]
_LEAST_WORK_PER_WEIGHT = 4  # reading a weight takes about as long as this many products


class Surveyor:
    def __init__(self, prepared: Prepared) -> None:
        editor = Editor(freeze(prepared.proto, prepared.store), prepared.store)
        sites = [site for layer in prepared.layers for site in layer.sites]
        # The output of a convolution and the input of a product give their sizes, and keep fusions whole.
        names = [site.input for site in sites]
        names += [layer.sites[0].end for layer in prepared.layers if layer.kind == "conv"]
        shapes = {name: editor.op("Shape", editor.values[name]) for name in names if name in editor.values}
        editor.graph.outputs.extend(shapes.values())
        self._names = {name: value.name or "" for name, value in shapes.items()}
        self._session = Session.of(editor.finish(), prepared.store)

    def __call__(self, inputs: Tensors) -> tuple[Tensors, Shapes]:
        outputs = self._session(inputs)
        return outputs, {name: tuple(outputs.pop(output).tolist()) for name, output in self._names.items()}


def work(prepared: Prepared, shapes: Shapes) -> float:
    """Billions of multiply-adds in one run. Layers that are only stored are guessed from the others."""
    positions = {
        layer.name: sum(
            math.prod(shapes.get(site.end, ())) / layer.columns
            if layer.kind == "conv"
            else math.prod(shapes.get(site.input, ())) / layer.rows
            for site in layer.sites
        )
        for layer in prepared.layers
        if layer.sites
    }
    usual = float(np.median(list(positions.values()))) if positions else 256
    computing = (layer for layer in prepared.layers if layer.kind != "table")
    total = sum(
        layer.size * max(positions.get(layer.name, usual), _LEAST_WORK_PER_WEIGHT) for layer in computing
    )
    # Moving activations costs about as much as 60 products each, which rules in slim convolutional models.
    return max(total + 60 * sum(map(math.prod, shapes.values())), 1e6) / 1e9


def difference(expected: Tensors, found: Tensors) -> tuple[float, str]:
    """The greatest relative error among the float outputs, and that output's name."""
    worst = (0.0, "")
    for name, wanted in expected.items():
        if wanted.dtype.kind in "fV" and wanted.size:
            if wanted.shape != found[name].shape:
                return math.inf, name
            finite = np.isfinite(wanted)
            want, got = wanted[finite].astype(np.float64), found[name][finite].astype(np.float64)
            error = float(np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30))
            worst = max(worst, (error if math.isfinite(error) else math.inf, name))
    return worst
