"""Small model folders, and a model run on data as a job would run it."""

import json

import onnxruntime
from data.samples import VOCABULARY, read

from bitwright.graph.load import load
from bitwright.models.sources import resolve_model
from bitwright.records import Reading
from bitwright.scratch import open_scratch

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": len(VOCABULARY), "initializer_range": 0.5}


def put(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit(path, **changes):
    put(path, json.loads(path.read_text()) | changes)


def outputs(model, data, **options):
    """For each sample in order, its row of each output; and the reading."""
    rows = {}
    with resolve_model(model, data, Reading(**options)) as source, open_scratch() as scratch:
        session = onnxruntime.InferenceSession(source.onnx)
        names = [output.name for output in session.get_outputs()]
        for batch in read(source.data, load(source.onnx, scratch).signature, **vars(source.reading)):
            for place, *row in zip(batch.ids, *session.run(None, batch.inputs), strict=True):
                rows[place] = dict(zip(names, row, strict=True))
    return [rows[place] for place in sorted(rows)], source.reading
