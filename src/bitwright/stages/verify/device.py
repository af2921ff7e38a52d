"""Shows on a few calls that the target's device agrees with the CPU that stood in for it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bitwright.backends import REFERENCE, Backend, Mode, outputs_if_accepted
from bitwright.data.batches import some_samples
from bitwright.graph.load import load
from bitwright.metrics.on_device import Witness, check_on_device
from bitwright.model.prepared import Prepared
from bitwright.model.scenario import Scenario
from bitwright.model.witnesses import few_samples
from bitwright.model.workload import Workload
from bitwright.records import Batch, Settings
from bitwright.records.findings import DeviceCheck
from bitwright.stages.verify.held_out import HeldOut

Calls = Sequence[Sequence[Batch]]
"""For each graph of a model, the inputs to run it on."""


def device_calls(
    prepared: Prepared, data: HeldOut, scenario: Scenario, workload: Workload, settings: Settings
) -> Calls:
    """Choose the calls: a few held-out samples, and one of each kind of stress samples.

    A model that writes would take minutes for one sample, so each of its graphs gets one typical call.
    """
    driver = prepared.driver
    if driver.writes_tokens:
        return [[Batch(scenario.feeds_of(role), np.zeros(1, np.int64))] for role in driver.roles]
    signature = prepared.model.signature
    own = few_samples(signature, data.own.batches, workload.work / workload.batch_size, settings)
    stressed = [some_samples(signature, inputs.batches[0], slice(1)) for inputs in data.stress]
    return [[*own, *stressed]]


def try_on_device(paths: Sequence[Path], calls: Calls, prepared: Prepared, backend: Backend) -> DeviceCheck:
    """Run a candidate's saved files on the back end's device, beside the CPU and the float model.

    Raises:
        RunError: If the device cannot load or run them.
    """
    assert backend.device is not None
    scratch = prepared.scratch
    driver = prepared.driver
    graphs = []
    for path, graph, batches in zip(paths, prepared.graphs, calls, strict=True):
        original = graph.original
        if not driver.runs_as_saved(original):  # both get the same draws
            is_cut_down = driver.writes_tokens or graph.is_merged
            original = driver.as_checked(original, scratch) if is_cut_down else graph.reference
            frozen = driver.as_checked(load(path, scratch).proto, scratch)
            path = scratch.new_path(".onnx")
            path.write_bytes(frozen.SerializeToString())

        in_float = REFERENCE.load(original, scratch, Mode.BRIEF)
        on_cpu = backend.open(path)
        witnesses = []
        for batch in batches:
            expected = outputs_if_accepted(in_float, batch.inputs)
            if expected is not None:
                witnesses.append(Witness(batch, expected, on_cpu(batch.inputs)))
        graphs.append((path, witnesses))
        del in_float, on_cpu
    return check_on_device(backend.device, graphs, scratch)
