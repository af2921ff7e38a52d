"""Runs the stages that a recipe needs before it can be written."""

from contextlib import contextmanager
from dataclasses import replace

from bitwright.graph.save import embed_weights
from bitwright.jobs import steps
from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import request_of
from bitwright.jobs.surveying import survey
from bitwright.recipes.rewrite import build_files
from bitwright.recipes.rounding import Rounding
from bitwright.support.cache import Cache


@contextmanager
def smoothed_model(model, data, **options):
    """With all of attention's products among its layers."""
    request = request_of({"stress": False, **options})
    with open_inputs(model, data, request, None) as inputs:
        surveyed = survey(inputs.prepared, inputs.split, request)
        prepared = replace(surveyed.prepared, layers=inputs.prepared.layers + inputs.prepared.products)
        surveyed = replace(surveyed, prepared=prepared)
        yield steps.calibrate_and_smooth(surveyed, request).smoothed


def rounding_for(smoothed, target):
    return Rounding(smoothed, target.saturates, Cache(smoothed.prepared.scratch))


def build(choices, rounding, smoothed, target):
    """The model as it would be saved."""
    (model,) = build_files(choices, rounding.encode, smoothed, target).values()
    return embed_weights(model, smoothed.prepared.scratch)
