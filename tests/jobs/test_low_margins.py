"""A sure classifier's few close calls are what shows a plan's loss."""

import numpy as np
from graphs import Net, run

from bitwright.jobs.inputs import open_inputs
from bitwright.jobs.options import request_of
from bitwright.jobs.surveying import survey


def ids(batches):
    return np.concatenate([batch.ids for batch in batches])


def test_the_search_gets_the_closest_calls_and_the_held_out_part_stays_as_it_was():
    net = Net()
    net.output(net.linear(net.input("x", "N", 128), 128, 64), "N", 64, name="logits")
    data, request = net.data(512), request_of({}, "class")
    best = np.sort(run(net.model(), data), axis=1)
    margins = best[:, -1] - best[:, -2]
    with open_inputs(net.model(), data, request, None) as inputs:
        given = inputs.split
        split = survey(inputs.prepared, given, request).split
        order = ids(split.calibration)
        assert sorted(order) == sorted(ids(given.calibration))
        assert margins[order[-128:]].max() <= margins[order[:-128]].min() + 1e-5
        assert list(ids(split.held_out)) == list(ids(given.held_out))
