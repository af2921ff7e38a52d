"""Fixes the shapes of a job's model, where its target or its user asks for that."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from bitwright.data.roles import is_cache
from bitwright.data.split import joined, open_data
from bitwright.jobs.options import Request
from bitwright.model.fixed_shapes import shapes_of_data, stated_shapes, with_shapes
from bitwright.model.model import Model
from bitwright.sources.source import Source
from bitwright.support.errors import InputError
from bitwright.support.events import assume


def shaped(source: Source, model: Model, request: Request) -> tuple[Source, Model]:
    """Return the model with fixed shapes if it is to have them, and the source with its data still unread.

    Raises:
        InputError: If the model runs in a loop, or a shape does not fit it.
    """
    settings = request.settings
    if not settings.shape and not request.target.dialect.fixes_shapes:
        return source, model
    signature = model.driver.data_signature
    has_cache = any(is_cache(spec.name) for spec in signature.inputs)
    if len(model.graphs) > 1 or model.driver.writes_tokens or has_cache:
        cause = "--shape asks for" if settings.shape else f"the target {settings.target!r} needs"
        raise InputError(
            f"A model that writes token by token cannot have the fixed shapes that {cause}. "
            "Quantize its encoder's file alone, or choose another --target without --shape."
        )

    shapes = stated_shapes(signature, settings.shape, settings.batch_size)
    if len(shapes) < len(signature.inputs):
        data = source.data
        if isinstance(data, Iterator):  # it can be read only once
            data, again = itertools.tee(data)
            source = replace(source, data=again)
        with open_data(data, signature, model.driver.options, settings.seed) as split:
            batches = joined(split.calibration, split.held_out)
            shapes = shapes_of_data(signature, batches, shapes, settings.batch_size)
    listed = [f"{spec.name} {'x'.join(map(str, shapes[spec.name]))}" for spec in signature.inputs]
    assume("shapes", ", ".join(listed))
    return source, with_shapes(model, shapes)
