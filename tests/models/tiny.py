"""Small model folders, and a model run on data as a job would run it."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
from data.samples import VOCABULARY, read, sentences

from bitwright.bundles.hub_folder import HubFolder
from bitwright.graph.load import load
from bitwright.records import DataOptions
from bitwright.sources.resolve import resolve_model
from bitwright.support.scratch import open_scratch

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": len(VOCABULARY), "initializer_range": 0.5}
REPORT = json.loads((Path(__file__).parents[1] / "report/fixtures/report_v1.json").read_text())


def put(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit(path, **changes):
    put(path, json.loads(path.read_text()) | changes)


def check_folder(source, out):
    HubFolder(source, out).check(0, ())


def write_folder(source, out, write_graph, report=REPORT):
    """Write a hub's folder, with a function in place of each graph. Returns the last graph's path."""
    check_folder(source, out)
    bundle = HubFolder(source, out)
    bundle.write(SimpleNamespace(save=lambda paths: [write_graph(path) for path in paths], report=report))
    return bundle.graph_paths[-1]


def _sentencepiece(path):
    """Train a small model, and return a vocabulary that numbers its pieces otherwise than it does."""
    import sentencepiece

    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(100)), model_writer=trained, vocab_size=22, minloglevel=2
    )
    path.write_bytes(trained.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(map(model.id_to_piece, range(3, 22)))]
    return {piece: number for number, piece in enumerate(pieces)}


def marian_tokenizer(transformers, folder):
    put(folder / "vocab.json", _sentencepiece(folder / "source.spm"))
    files = [str(folder / name) for name in ("source.spm", "source.spm", "vocab.json")]
    transformers.MarianTokenizer(*files).save_pretrained(folder)


def m2m_tokenizer(transformers, folder):
    put(folder / "vocab.json", _sentencepiece(folder / "sentencepiece.bpe.model"))
    files = [str(folder / name) for name in ("vocab.json", "sentencepiece.bpe.model")]
    transformers.M2M100Tokenizer(*files, src_lang="fr").save_pretrained(folder)


def outputs(model, data, **options):
    """For each sample in order, its row of each output; and the data's options."""
    rows = {}
    with resolve_model(model, data, DataOptions(**options)) as source, open_scratch() as scratch:
        session = onnxruntime.InferenceSession(source.graphs[0])
        names = [output.name for output in session.get_outputs()]
        for batch in read(
            source.data, load(source.graphs[0], scratch).signature, **vars(source.data_options)
        ):
            for place, *row in zip(batch.ids, *session.run(None, batch.inputs), strict=True):
                rows[place] = dict(zip(names, row, strict=True))
    return [rows[place] for place in sorted(rows)], source.data_options
