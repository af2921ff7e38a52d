"""Scores whole arrays through the metrics' batch interface."""

import pickle

import numpy as np

from bitwright.metrics import Evidence, Goal, choose_metric
from bitwright.records.batch import Batch
from bitwright.records.data_options import DataOptions
from bitwright.records.signature import Signature, TensorSpec


def _specs(arrays, last_ops=None, selected=(), ranked=()):
    return tuple(
        TensorSpec(
            name,
            x.dtype,
            ("N", *x.shape[1:]),
            (last_ops or {}).get(name, ""),
            selected=name in selected,
            ranked=name in ranked,
        )
        for name, x in arrays.items()
    )


def _parts(arrays, size):
    if isinstance(arrays, list):
        return arrays
    count = len(next(iter(arrays.values())))
    return [{name: x[at : at + size] for name, x in arrays.items()} for at in range(0, count, size)]


class Case:
    """`name` is a metric or a Goal. Outputs are a dict of whole arrays, or a list of each batch's."""

    def __init__(
        self,
        name,
        wanted,
        inputs=None,
        label=None,
        mask=None,
        size=8,
        group=None,
        last_ops=None,
        operators=(),
        run=None,
        selected=(),
        ranked=(),
        **options,
    ):
        self.size = size
        count = len(next(iter((inputs or wanted).values())))
        inputs = inputs or {"x": np.zeros((count, 2), np.float32)}
        self.batches = []
        for number, part in enumerate(_parts(inputs, size)):
            rows = slice(number * size, (number + 1) * size)
            extras = [None if array is None else array[rows] for array in (label, mask, group)]
            self.batches.append(Batch(part, np.arange(count)[rows], *extras))
        outputs = _parts(wanted, size)
        specs = _specs(outputs[0], last_ops, selected, ranked)
        signature = Signature(_specs(inputs), specs, (), frozenset(operators))
        evidence = Evidence(
            signature, self.batches[:4], outputs[:4], DataOptions(**options), self.batches, run
        )
        self.metric = choose_metric(name if isinstance(name, Goal) else Goal(name), evidence)
        self.references = pickle.loads(pickle.dumps(list(map(self.metric.reference, self.batches, outputs))))

    @property
    def criteria(self):
        return [(x.metric.name, *x.metric.subjects, x.budget) for x in self.metric.criteria]

    def score(self, found, run=None):
        tally = self.metric.tally(run)
        for triple in zip(self.batches, self.references, _parts(found, self.size), strict=True):
            tally.add(*triple)
        return tally.result()

    def learn_from_float(self, others):
        """The float model's outputs on samples that are not scored."""
        count = len(next(iter(others.values())))
        self.metric.learn_from_float(Batch({}, 10**6 + np.arange(count)), others)
        return self

    def loss(self, found):
        return np.mean(list(map(self.metric.loss, self.batches, self.references, _parts(found, self.size))))


def score(name, wanted, found, **options):
    """For a model with one output."""
    return Case(name, {"logits": wanted}, **options).score({"logits": found})


def pictures(count):
    return {"images": np.zeros((count, 3, 4, 4), np.float32)}


def scenes(rng, count=32, anchors=120, classes=3):
    """Centred boxes and class scores: four objects an image, each found by two anchors."""
    boxes = np.concatenate(
        [rng.uniform(100, 540, (count, anchors, 2)), rng.uniform(16, 24, (count, anchors, 2))], -1
    )
    scores = rng.uniform(0, 0.01, (count, anchors, classes))
    boxes[:, :4, 0] = [100, 200, 300, 400]
    boxes[:, 4:8] = boxes[:, :4] + 0.5
    for anchor in range(4):
        scores[:, anchor, anchor % classes] = rng.uniform(0.6, 0.95, count)
    scores[:, 4:8] = 0.8 * scores[:, :4]
    return boxes, scores


def yolo(boxes, scores):
    return np.concatenate([boxes, scores], -1).swapaxes(1, 2)


def transcripts(rng, count=32, frames=40, symbols=12, blank=0):
    """Every other frame is blank, so each line has frames / 2 characters."""
    path = np.where(
        np.arange(frames) % 2, (blank + rng.integers(1, symbols, (count, frames))) % symbols, blank
    )
    return 8 * np.eye(symbols)[path] + rng.normal(0, 0.5, (count, frames, symbols))


def tones(rng, count=8, phase=0.0):
    time = np.arange(8192) / 22050
    pitch = rng.uniform(200, 400, (count, 1))
    return sum(0.3 / k * np.sin(2 * np.pi * k * pitch * time + phase) for k in (1, 3, 5)) * np.hanning(8192)
