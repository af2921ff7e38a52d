"""Small signatures and data for the readers' tests."""

import json

import numpy as np

from bitwright.data.sources import open_samples
from bitwright.data.split import open_data
from bitwright.records.data_options import DataOptions
from bitwright.records.signature import Signature, TensorSpec
from bitwright.support.scratch import open_scratch

WORDS = [f"w{number}" for number in range(60)] + ["café", ",", "."]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]


def spec(name, *shape, dtype=np.float32):
    return TensorSpec(name, np.dtype(dtype), shape)


def takes(*inputs, gives=None):
    return Signature(inputs, tuple(gives or [spec("y", "N", 3)]))


PLAIN = takes(spec("x", "N", 4))
ENCODER = takes(
    *(spec(n, "N", "T", dtype=np.int64) for n in ("input_ids", "attention_mask", "token_type_ids"))
)


def numbered(count, width=4):
    """Each sample holds its own number."""
    return np.repeat(np.arange(count, dtype=np.float32)[:, None], width, 1)


def read(source, signature=PLAIN, seed=0, **options):
    """Every batch, the calibration part first."""
    with open_data(source, signature, DataOptions(**options), seed) as split:
        return [*split.calibration, *split.held_out]


def sample_set(source, signature, **options):
    with open_scratch() as scratch:
        return open_samples(source, signature, DataOptions(**options), 4096, scratch)


def in_order(batches, name=None):
    """One input's samples, or else the labels, in the order of the user's data."""
    rows = {
        int(place): row
        for batch in batches
        for place, row in zip(batch.ids, batch.inputs[name] if name else batch.label, strict=True)
    }
    return [rows[place] for place in sorted(rows)]


def bert_folder(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n", "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"strip_accents": False, **config}))
    return folder


def sentences(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(3, 12))) + " café ." for _ in range(count)]


def ids_of(text):
    return [VOCABULARY.index(word) for word in text.split()]
